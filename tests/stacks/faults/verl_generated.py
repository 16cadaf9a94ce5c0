"""The confirmed faults of verl that only generated jobs show."""

import json
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

from faults.direct import FIXTURES, MODEL, QWEN, REPLY, USER, get, model_config, parquet, png, raises
from faults.direct_jobs import with_lora
from faults.registry import fault


@fault(
    "SFT crashes on a batch in which the first row has no image and another has one",
    effect="A job on text and images fails at the first such batch.",
    harm="ruins",
    reach="common",
    when="only some rows have images",
    source="SFTTensorCollator.collate_variable_batch",
    jobs=r"sft/\S*some-images",
    raises="multi_modal_inputs",
)
def sft_asks_the_first_row_for_images():
    """The collator takes the keys of all rows, and looks each up in the first."""
    shown = {"messages": [USER | {"content": "<image>u"}, REPLY], "images": [{"bytes": png(16, 16)}]}
    rows, loaded = parquet([{"messages": [USER, REPLY], "images": []}, shown]), model_config(QWEN)
    settings = {"pad_mode": "no_padding", "ignore_input_ids_mismatch": True, "image_patch_size": 4}
    dataset = get("utils.dataset.multiturn_sft_dataset.MultiTurnSFTDataset")(
        rows, loaded.tokenizer, settings, loaded.processor
    )
    collate, items = get("utils.dataset.dataset_utils.SFTTensorCollator")("no_padding"), [dataset[0], dataset[1]]
    return isinstance(raises(lambda: collate(items)), KeyError) and not raises(lambda: collate(items[::-1]))


@fault(
    "The merger writes a LoRA adapter for Qwen2.5-VL that peft refuses",
    effect="Its `target_modules` have `0` and `2`, from the vision tower, and those name whole blocks too.",
    harm="ruins",
    trigger={f"{MODEL}.lora_rank": "*"},
    when="the adapter covers a Qwen2.5-VL's vision tower, as it does by default",
    workaround="In adapter_config.json, write merger.mlp.0 and merger.mlp.2 for those two.",
    source="BaseModelMerger.save_lora_adapter",
    jobs=r"\S+/exported=merger,lora,model=qwen2_5_vl",
    raises="do not load",
)
def the_merger_targets_modules_by_their_number():
    def model():
        auto = import_module("transformers").AutoModelForImageTextToText
        return auto.from_pretrained(FIXTURES / "checkpoints/qwen2_5_vl")

    merger = mock.Mock(**{"config.target_dir": tempfile.mkdtemp(dir="."), "_load_lora_train_meta.return_value": None})
    get("model_merger.base_model_merger.BaseModelMerger").save_lora_adapter(merger, with_lora(model()).state_dict())
    folder = Path(merger.config.target_dir, "lora_adapter")
    refusal = raises(lambda: import_module("peft").PeftModel.from_pretrained(model(), folder))
    targets = json.loads((folder / "adapter_config.json").read_bytes())["target_modules"]
    return "0" in targets and "is not supported" in str(refusal)
