import hydra
import ray
from verl.trainer.main_ppo import run_ppo
from verl.trainer.main_ppo_v0 import BaseTaskRunner
from verl.trainer.ppo.utils import create_rl_dataset, create_rl_sampler
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.device import auto_set_device

from tally.trainer import TallyTrainer


class Runner(BaseTaskRunner):
    def run(self, config):
        actor, group = self.add_actor_rollout_worker(config)
        self.add_critic_worker(config)
        self.add_reward_model_resource_pool(config)
        self.add_ref_policy_worker(config, actor)
        model, data = omega_conf_to_dataclass(config.actor_rollout_ref.model), config.data
        rows = [
            create_rl_dataset(data[f"{split}_files"], data, model.tokenizer, model.processor, split == "train", most)
            for split, most in (("train", data.train_max_samples), ("val", data.val_max_samples))
        ]
        trainer = TallyTrainer(
            config,
            model.tokenizer,
            self.role_worker_mapping,
            self.init_resource_pool_mgr(config),
            group,
            processor=model.processor,
            train_dataset=rows[0],
            val_dataset=rows[1],
            collate_fn=collate_fn,
            train_sampler=create_rl_sampler(data, rows[0]),
        )
        trainer.init_workers()
        trainer.fit()


def launch(config):
    auto_set_device(config)
    run_ppo(config, ray.remote(Runner))


@hydra.main(config_path="config", config_name="tally", version_base=None)
def main(config):
    launch(config)


if __name__ == "__main__":
    main()
