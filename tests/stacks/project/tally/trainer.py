import itertools

import numpy
from verl import DataProto
from verl.trainer.ppo.metric_utils import compute_data_metrics
from verl.trainer.ppo.ray_trainer import RayPPOTrainer, compute_advantage
from verl.utils.metric import reduce_metrics
from verl.utils.tracking import Tracking


class TallyTrainer(RayPPOTrainer):
    def fit(self):
        if self.use_critic or self.config.algorithm.use_kl_in_reward or self.config.algorithm.adv_estimator == "remax":
            raise NotImplementedError("tally has no critic, no greedy baseline and no KL in the reward")
        schedule = self.config.trainer
        logger = Tracking(schedule.project_name, schedule.experiment_name, schedule.logger)
        self.global_steps = 0
        self._load_checkpoint()
        self.checkpoint_manager.update_weights()
        if schedule.val_before_train:
            logger.log(self._validate(), self.global_steps)
        if schedule.val_only:
            return
        epochs = itertools.chain.from_iterable(itertools.repeat(self.train_dataloader))
        for rows in itertools.islice(epochs, self.total_training_steps - self.global_steps):
            self.global_steps += 1
            metrics = self.learn(self.collect(DataProto.from_single_dict(rows)))
            if schedule.save_freq > 0 and self.global_steps % schedule.save_freq == 0:
                self._save_checkpoint()
            self.checkpoint_manager.update_weights()  # The sampler follows the policy.
            if schedule.test_freq > 0 and self.global_steps % schedule.test_freq == 0:
                metrics |= self._validate()
            logger.log(metrics, self.global_steps)

    def collect(self, prompts):
        rollout = self.config.actor_rollout_ref.rollout
        prompts.non_tensor_batch["uid"] = numpy.array(list(map(str, range(len(prompts)))), dtype=object)
        samples = self.async_rollout_manager.generate_sequences(self._get_gen_batch(prompts).repeat(rollout.n))
        self.checkpoint_manager.sleep_replicas()
        batch = prompts.repeat(rollout.n).union(samples)
        lengths = batch.batch["attention_mask"].sum(-1).tolist()
        batch.meta_info |= {"temperature": rollout.temperature, "global_token_num": lengths}
        batch = batch.union(self._compute_old_log_prob(batch)[0])
        return batch.union(self._compute_ref_log_prob(batch)) if self.use_reference_policy else batch

    def learn(self, batch):
        method, columns = self.config.algorithm, batch.batch
        columns["token_level_scores"] = columns["token_level_rewards"] = columns["rm_scores"]
        by_std = method.norm_adv_by_std_in_grpo
        compute_advantage(batch, method.adv_estimator, method.gamma, norm_adv_by_std_in_grpo=by_std, config=method)
        metrics = reduce_metrics(self._update_actor(batch).meta_info["metrics"])
        return metrics | compute_data_metrics(batch, use_critic=False) | {self.config.tally.metric: len(batch)}
