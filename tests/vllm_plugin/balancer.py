"""vLLM's expert load balancing, on ranks that take turns in one process."""

from contextlib import suppress
from types import SimpleNamespace

import torch
from vllm.distributed.eplb.eplb_communicator import EplbCommunicator
from vllm.distributed.eplb.eplb_state import compute_logical_maps
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

from tests.vllm_plugin.engine import DEVICE


class _Mailbox(EplbCommunicator):
    """Stands in for NCCL. Its `execute` raises a `KeyError` while a sender has had no turn."""

    def __init__(self, rank, mail):
        self.rank, self.mail, self.awaited = rank, mail, []

    def add_send(self, tensors, dst_rank, expert_id):
        self.mail[self.rank, dst_rank, expert_id] = [each.clone() for each in tensors]

    def add_recv(self, tensors, src_rank, expert_id):
        self.awaited.append((tensors, (src_rank, self.rank, expert_id)))

    def execute(self):
        for buffers, key in self.awaited:
            for buffer, sent in zip(buffers, self.mail[key], strict=True):
                buffer.copy_(sent)


class Balancer:
    """A placement names the expert in each slot of all ranks."""

    def __init__(self, layers, placement):
        self.layers, self.placement = layers, placement
        # vLLM takes these views once, and then writes to them.
        self._weights = [list(layer.experts.get_expert_weights()) for layer in layers]
        experts, slots = layers[0].config.num_experts, len(placement)
        self._slots = torch.full((1, experts, slots - experts + 1), -1, device=DEVICE)
        self._replicas = torch.zeros(1, experts, dtype=torch.long, device=DEVICE)
        self._load = torch.zeros(1, slots, dtype=torch.int32, device=DEVICE)
        for layer in layers:
            if state := layer.runner.router.eplb_state:
                layer.runner.set_eplb_state(0, self._load, self._slots, self._replicas)
                state.should_record_tensor = torch.tensor(True, device=DEVICE)
                state.num_unpadded_tokens_tensors = [torch.tensor(1 << 20, device=DEVICE).int()]
                if DEVICE == "cpu":
                    # Without a GPU, vLLM leaves the ids as they are.
                    layer.runner.router._apply_eplb_mapping = self._some_replica

    def move_weights(self, placement):
        mail, waiting = {}, set(range(len(self.layers)))
        # A rank that has to wait has sent its experts and written none, so it can start again.
        for rank in sorted(waiting):
            with suppress(KeyError):
                self._rearrange(rank, placement, mail)
                waiting.remove(rank)
        for rank in waiting:
            self._rearrange(rank, placement, mail)
        self.placement = placement

    def steer_routers(self):
        """In place, as captured graphs read these tables."""
        slots, replicas = compute_logical_maps(self.placement[None], self._replicas.shape[1])
        self._slots.fill_(-1)[..., : slots.shape[-1]].copy_(slots)
        self._replicas.copy_(replicas)

    def _rearrange(self, rank, placement, mail):
        weights = self._weights[rank]
        buffers = [torch.empty_like(each) for each in weights]
        group = SimpleNamespace(size=lambda: len(self.layers), rank=lambda: rank)
        rearrange_expert_weights_inplace(
            self.placement[None], placement[None], [weights], buffers, group, _Mailbox(rank, mail)
        )

    def _some_replica(self, ids):
        replica = torch.arange(len(ids))[:, None] % self._replicas[0, ids]
        return self._slots[0, ids, replica].to(ids.dtype)
