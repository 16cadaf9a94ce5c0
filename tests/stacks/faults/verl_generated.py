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


@fault(
    "A vision model's update crashes on a batch whose rows all have one length",
    effect="The job fails at the first such batch, such as one of a single prompt whose samples are all cut off.",
    harm="ruins",
    when="the model has positions on several axes, as Qwen's vision models do",
    source="maybe_fix_3d_position_ids",
    jobs=r"v[01]/\S*lengths=equal\S*model=",
    raises="split_with_sizes|must match the size",
)
def rows_of_one_length_lose_their_ragged_axis():
    """Where no axis is ragged, torch takes the first for that. The worker then declares that the second is."""
    torch, batch_of = import_module("torch"), import_module("tensordict").TensorDict
    queue = import_module("transfer_queue.storage.managers.simple_storage_manager").AsyncSimpleStorageManager

    def of_v1(lengths):
        rows = [torch.arange(length).repeat(4, 1) for length in lengths]
        return batch_of({"position_ids": queue._pack_field_values(rows)}, len(rows))

    def of_v0(lengths):
        mask = (torch.arange(8) < torch.tensor(lengths)[:, None]).long()
        fields = {"input_ids": mask, "attention_mask": mask, "response_mask": mask[:, 4:]}
        fields["position_ids"] = torch.arange(8).repeat(len(mask), 4, 1)
        return get("workers.utils.padding.left_right_2_no_padding")(batch_of(fields, len(mask)))

    def crashes(batch):
        get("utils.tensordict_utils.maybe_fix_3d_position_ids")(batch)
        return isinstance(raises(lambda: get("utils.tensordict_utils.chunk_tensordict")(batch, 2)), RuntimeError)

    return all(crashes(made([6, 6])) and not crashes(made([6, 7])) for made in (of_v0, of_v1))
