"""Two real schedulers around the fake model, joined by transfers whose messages arrive in any order."""

import random
from collections import defaultdict
from dataclasses import replace

from p2pkv.protocol.cache_specs import STATE_ROWS
from p2pkv.protocol.requests import Failure, Output
from p2pkv.scheduling.scheduler import Scheduler
from p2pkv.scheduling.transfers import AcceptKV, CancelKV, ExpectKV, OfferKV, SendHandoff, WithdrawKV
from tests.support.fake_model import NUM_LAYERS, FakePool, FakeRunner, scheduler_config


class FakeWorker:
    def __init__(
        self,
        blocks,
        block_size=4,
        seqs=4,
        budget=7,
        snapshots=None,
        host_blocks=0,
        window=None,
        window_blocks=0,
        max_model_len=None,
    ):
        config = scheduler_config(
            blocks, block_size, seqs, budget, snapshots, host_blocks, window, window_blocks
        )
        self.scheduler = Scheduler(replace(config, max_model_len=max_model_len or config.max_model_len))
        kv_pool = FakePool(block_size)
        state_pool = None if snapshots is None else FakePool(STATE_ROWS)
        window_pools = [FakePool(block_size)] if window else []
        self.pools = [kv_pool, state_pool] if state_pool else [kv_pool, *window_pools]
        self.runner = FakeRunner(
            self.scheduler.config, [kv_pool], state_pool, rng=None, window_pools=window_pools
        )
        self._launched = None

    def step(self):
        """As on a GPU, the next step is launched before the last one is read."""
        if self.scheduler.must_wait_for_beams:
            self._read_launched_step()
        step = self.scheduler.schedule()
        if step:
            self.runner.forward(step.forward_input(), step.sample_params())
        self._read_launched_step()
        if step:
            self.runner.sample(self.scheduler.sampling_input(step, set()))
        self._launched = step

    def _read_launched_step(self):
        if self._launched:
            self.scheduler.update_from_output(self._launched, self.runner.read_output())
            self._launched = None


class Pair:
    def __init__(self, prefill, decode, seed):
        self.prefill = prefill
        self.decode = decode
        self.failed = set()
        self._rng = random.Random(seed)
        self._commands = defaultdict(dict)  # for each transfer, its latest command of each type
        self._outputs = defaultdict(lambda: defaultdict(list))

    def answer(self, request):
        return [tokens for _, tokens in sorted(self._outputs[request.id].items())]

    def run(self, num_steps):
        for _ in range(num_steps):
            self._rng.choice([self.prefill, self.decode]).step()
            for worker in self.prefill, self.decode:
                for action in worker.scheduler.take_actions():
                    self._record(action)
            for transfer_id, commands in list(self._commands.items()):
                if self._rng.random() < 0.5:
                    self._advance_transfer(transfer_id, commands)

    def run_until_idle(self, max_steps):
        for _ in range(max_steps // 20):
            self.run(20)
            if self.prefill.scheduler.stats().is_idle and self.decode.scheduler.stats().is_idle:
                return

    def assert_idle(self):
        for scheduler in self.prefill.scheduler, self.decode.scheduler:
            stats = scheduler.stats()
            assert stats.running == stats.waiting == 0
            assert stats.state_slots_in_use == 0
            assert stats.blocks_in_use == stats.window_blocks_in_use == 0
        assert self.decode.scheduler.counters.prompt_tokens_computed == 0

    def _record(self, action):
        if isinstance(action, Output):
            tokens = self._outputs[action.request_id][action.choice]
            tokens[action.position : action.position + len(action.tokens)] = action.tokens
        elif isinstance(action, Failure):
            self.failed.add(action.request_id)
        else:
            self._commands[action.transfer_id][type(action)] = action

    def _advance_transfer(self, transfer_id, commands):
        sender = self.prefill.scheduler
        receiver = self.decode.scheduler
        if CancelKV in commands:
            for scheduler, first_command in (sender, OfferKV), (receiver, ExpectKV):
                if commands.pop(first_command, None):
                    scheduler.on_transfer_ended(transfer_id, error="cancelled")
        elif commands.pop(WithdrawKV, None):
            del commands[AcceptKV]
            receiver.on_transfer_withdrawn(transfer_id)
        elif OfferKV in commands and ExpectKV in commands and "offered" not in commands:
            commands["offered"] = True
            receiver.on_transfer_offered(transfer_id, [commands[OfferKV].sequences[0].stop])
        elif "offered" in commands and AcceptKV in commands and SendHandoff in commands:
            self._copy(transfer_id, *commands[OfferKV].sequences, *commands[AcceptKV].sequences)
            receiver.on_transfer_ended(transfer_id, commands[SendHandoff].handoff)
            sender.on_transfer_ended(transfer_id)
            del self._commands[transfer_id]

    def _copy(self, transfer_id, offered, accepted):
        for index, group in enumerate(self.decode.scheduler.config.cache_groups):
            source = self.prefill.pools[index]
            target = self.decode.pools[index]
            rows = group.spec.rows_to_transfer(accepted.start, accepted.stop)
            target.claim(transfer_id, accepted.block_tables[index], rows)
            for layer in range(NUM_LAYERS):
                for row in rows:
                    value = source.read(layer, offered.block_tables[index], row)
                    target.write(transfer_id, layer, accepted.block_tables[index], row, value)
            target.release(lambda writer: writer == transfer_id)
