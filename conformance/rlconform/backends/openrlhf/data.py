"""OpenRLHF's datasets, from a file to the sampler or to the SFT loss."""

import asyncio
from types import SimpleNamespace
from typing import Any

from rlconform.backends.keys import translated
from rlconform.backends.openrlhf.stack import Configs
from rlconform.backends.scripted import write_files
from rlconform.oracles.media import summarise
from rlconform.protocol import Unsupported
from rlconform.protocol.request import Settings
from rlconform.protocol.tokens import Episode, Message, Sampled, StoredRows, Stream

NAMES = {
    "data.prompt_key": "data.input_key",
    "data.messages_key": "data.input_key",
    "data.max_length": "data.max_len",
    "data.train_max_samples": "data.max_samples",
    "data.seed": "train.seed",
}


class Data(Configs):
    def rollout(
        self,
        model: str,
        tools: Any,
        samples: list[Sampled],
        config: Settings,
        prompts: list[list[Message]] | None = None,
        files: list[StoredRows] | None = None,
    ) -> list[Episode]:
        from openrlhf.trainer.ppo_trainer import prepare_datasets
        from openrlhf.utils import get_tokenizer
        from openrlhf.utils.agent import SingleTurnAgentExecutor

        keys = dict(config)
        if tools:
            raise Unsupported("OpenRLHF leaves tools to a user's own agent")
        if keys.pop("data.filter_overlong_prompts", False) or keys.pop("data.truncation", "left") != "left":
            raise Unsupported("OpenRLHF always cuts an overlong prompt on the left")
        keys.pop("data.shuffle", None)  # Its loader always shuffles, and the rows are read from the dataset.
        budget = keys.pop("data.max_response_length", 8)
        flags = {"data.max_len": keys.pop("data.max_prompt_length") + budget, "data.input_key": "prompt"}
        stored = files or [{"format": "jsonl", "rows": [{"prompt": prompt} for prompt in prompts or ()]}]
        flags |= {"data.prompt_dataset": ",".join(write_files(stored)), "data.apply_chat_template": True}
        strategy = self.strategy(flags | translated(keys, NAMES))
        strategy.setup_distributed()
        tokenizer = get_tokenizer(model, None, "left", strategy)
        dataset = prepare_datasets(strategy, tokenizer)[0].dataset

        async def generate(*_: Any, **__: Any) -> Any:
            return SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=samples[0]["ids"][:budget], finish_reason="stop")]
            )

        def episode(_: str, prompt: str, label: Any, images: Any) -> Episode:
            settings, engine = SimpleNamespace(max_tokens=budget, logprobs=None), SimpleNamespace(generate=generate)
            limit = strategy.args.data.max_len
            done = asyncio.run(
                SingleTurnAgentExecutor().execute(prompt, label, settings, limit, tokenizer, engine, images)
            )
            ids, ((start, _),) = done["observation_tokens"], done["action_ranges"]
            return {"prompt": ids[:start], "features": summarise(done["mm_train_inputs"] or {})}

        return [episode(*dataset[row]) for row in range(len(dataset))]

    def sft_dataset(self, model: str, files: list[StoredRows], config: Settings) -> list[Stream]:
        from openrlhf.datasets import SFTDataset
        from openrlhf.datasets.utils import blending_datasets
        from transformers import AutoTokenizer

        keys, columns = dict(config), {key for file in files for row in file["rows"] for key in row}
        if keys.pop("data.apply_chat_template_kwargs", None) or columns & {"tools", "images"}:
            raise Unsupported("OpenRLHF's SFT takes no tools, images or template arguments")
        flags = {"data.input_key": "messages", "data.apply_chat_template": True, "data.multiturn": True}
        strategy = self.strategy(flags | translated(keys, NAMES), "sft")
        rows = blending_datasets(",".join(write_files(files)), None, strategy)
        tokenizer, limit = AutoTokenizer.from_pretrained(model), strategy.args.data.max_len
        dataset = SFTDataset(rows, tokenizer, limit, strategy, num_processors=None, multiturn=True)
        items = (dataset[row] for row in range(len(dataset)))
        # Its mask lies on the token before the one that is trained.
        return [{"ids": ids[0], "mask": [0, *mask[0, :-1].long().tolist()], "features": {}} for ids, _, mask in items]
