from broken.fault import Fault

FAULTS = [
    Fault("data.prompt-text", "nothing is decoded", "data/fidelity.py", "not in decoded", "is None"),
    Fault("data.sft-cut-off", "any row is taken", "data/sft_dataset.py", "if not any(mask[1:]):", "if False:"),
    Fault("rollout.own-call", "any format is taken", "tokens/episode.py", "chosen not in fitting", "False"),
    Fault("update.loaded-weights", "the report is not read", "training/model.py", 'about["missing_keys"]', "()"),
    Fault("update.no-dropout", "dropout stays", "training/ppo.py", "engine.scorer.remove_dropout()", "pass"),
    Fault("run.kept-updates", "bfloat16 stays", "training/engine.py", "kept_in = torch.float32", "pass"),
    Fault(
        "run.others-checkpoints",
        "any checkpoint is pruned",
        "training/checkpoint.py",
        'mark in (old / "trainer.json").read_bytes()',
        "True",
    ),
    Fault("reward.near-miss", "math-verify alone decides", "data/scorers.py", "in wanted.items()", "in ()"),
    Fault("reward.opened-thought", "the prompt is not read", "training/reward.py", '.endswith("<think>")', " is None"),
]
