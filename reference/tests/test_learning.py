"""The trainers really train: held-out accuracy goes from chance to over 0.9."""

import pytest
import transformers


@pytest.mark.parametrize(
    ("task", "model_type", "estimator", "steps"),
    [
        ("digits", "qwen3", "rloo", 80),
        ("digits", "qwen3", "grpo", 80),
        ("digits", "qwen3", "gae", 80),
        ("digits", "qwen3_5_moe", "rloo", 80),
        ("image", "qwen3_5", "rloo", 30),
        ("tool", "qwen3", "rloo", 200),
    ],
)
def test_rl_learns(toy, task, model_type, estimator, steps):
    run = toy(task, model_type)
    schedule = f"trainer.total_training_steps={steps}", f"trainer.test_freq={steps}"
    metrics = run.run("run", f"algorithm.adv_estimator={estimator}", "data.train_max_samples=512", *schedule)
    first, last = (metrics[index][1][f"val-core/{task}/acc/mean@1"] for index in (0, -1))
    assert first < 0.3
    assert last > 0.9


def test_sft_learns_and_its_export_loads(toy):
    run = toy("sft")
    metrics = run.run("run", "trainer.total_training_steps=120")
    assert metrics[-1][1]["val/loss"] < 0.1 < 2 < metrics[0][1]["train/loss"]

    folder = run.folder / "run/global_step_120/actor/huggingface"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "7301"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model(**prompt).logits[0, -1].argmax()) == "7"
