"""Stand-ins for the libraries under vLLM's all-to-all layers, which themselves run unchanged."""

from types import SimpleNamespace

import torch

from moe_backends.formats.fp8 import E4M3, E4M3_MAX
from tests.vllm_plugin.ranks import Network

SPARE_ROWS = 5


def quantize_groups(x, size, **_):
    groups = x.float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(dim=-1) / E4M3_MAX
    return (groups / scales[..., None]).flatten(-2).to(E4M3), scales


def as_low_latency_fp8(x):
    """DeepEP stores each expert's scales by columns."""
    codes, scales = quantize_groups(x, 128)
    return codes, scales.mT.contiguous().mT


def _padded(rows, filler):
    return torch.cat([rows, rows.new_full((SPARE_ROWS, rows.shape[1]), filler)])


def _bytes(tensor):
    """Indexing and joining are not implemented for FP8 everywhere."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


class AllGather(Network):
    """vLLM's group of expert-parallel ranks, with `allgather_reducescatter`."""

    def dispatch(self, x, topk_weights, topk_ids, is_sequence_parallel, extra_tensors):
        assert extra_tensors is None
        gathered = self.all_gather(x, topk_weights, topk_ids)
        self._sizes = [len(each) for each in gathered[0]]
        return tuple(map(torch.cat, gathered))

    def allocate_combine_input(self, *args, **kwargs):
        return None

    def combine_into_output(self, partial, output, is_sequence_parallel):
        (partials,) = self.all_gather(partial.float())
        output.copy_(sum(partials).split(self._sizes)[self.rank])


class DeepEp(Network):
    """DeepEP's `Buffer`: a rank gets only the tokens that it has an expert for, with local ids."""

    _DONE = SimpleNamespace(event=None)

    def capture(self):
        return None

    def get_dispatch_layout(self, num_experts, **_):
        self._share = num_experts // self.size
        return None, None, None, None, None

    def dispatch(self, x, topk_idx, topk_weights, **_):
        payload = x if isinstance(x, tuple) else (x,)
        self.dtype_sent = payload[0].dtype
        gathered = self.all_gather(topk_idx, topk_weights, *map(_bytes, payload))
        ids, weights, *rows = map(torch.cat, gathered)
        is_local = ids // self._share == self.rank
        taken = is_local.any(dim=1)
        ids = (ids % self._share).where(is_local, -1)[taken]
        rows = [each[taken].view(sent.dtype) for each, sent in zip(rows, payload, strict=True)]
        counts = ids[ids >= 0].bincount(minlength=self._share).tolist()
        handle = taken, [len(each) for each in gathered[0]]
        received = tuple(rows) if isinstance(x, tuple) else rows[0]
        return received, ids, weights[taken], counts, handle, self._DONE

    def combine(self, x, handle, **_):
        taken, sizes = handle
        partial = x.new_zeros(len(taken), x.shape[1], dtype=torch.float32)
        partial[taken] = x.float()
        (partials,) = self.all_gather(partial)
        return sum(partials).split(sizes)[self.rank].to(x.dtype), None, self._DONE


class DeepEpV2(DeepEp):
    """Its `ElasticBuffer`, which returns more rows than it fills."""

    num_max_tokens_per_rank = 2048

    def dispatch(self, x, topk_idx, topk_weights, num_experts, **_):
        self.get_dispatch_layout(num_experts)
        x, ids, weights, _, route_back, done = super().dispatch(x, topk_idx, topk_weights)
        filled = torch.tensor([len(x)], device=x.device, dtype=torch.int32)
        handle = SimpleNamespace(psum_num_recv_tokens_per_scaleup_rank=filled, back=route_back)
        return _padded(x, torch.nan), _padded(ids, 0), _padded(weights, torch.nan), handle, done

    def combine(self, x, handle, **_):
        return super().combine(x[:-SPARE_ROWS], handle.back)


class DeepEpLowLatency(Network):
    """Its low-latency mode: a batch of fixed size for each expert, with anything in the padding."""

    def low_latency_dispatch(self, x, ids, most_tokens, experts, use_fp8, use_ue8m0, **_):
        assert len(x) <= most_tokens and not use_ue8m0
        self.dtype_sent, share = E4M3 if use_fp8 else x.dtype, experts // self.size
        rows, ids = map(torch.cat, self.all_gather(x, ids))
        local = self.rank * share + torch.arange(share, device=x.device)
        is_routed = ids == local[:, None, None]
        counts = is_routed.sum(dim=(1, 2)).int()
        valid = torch.arange(most_tokens * self.size, device=x.device) < counts[:, None]
        _, tokens, slots = is_routed.nonzero(as_tuple=True)
        batches = x.new_full((*valid.shape, x.shape[1]), torch.nan)
        batches[valid] = rows[tokens]
        received = as_low_latency_fp8(batches) if use_fp8 else batches
        return received, counts, (valid, tokens, slots, ids.shape), None, lambda: None

    def low_latency_combine(self, x, ids, topk_weights, handle, out, **_):
        valid, tokens, slots, shape = handle
        by_slot = x.new_zeros(*shape, x.shape[2], dtype=torch.float32)
        by_slot[tokens, slots] = x[valid].float()
        parts, senders = self.all_gather(by_slot, ids)
        own = sum(parts).split([len(each) for each in senders])[self.rank]
        out.copy_((own * topk_weights[..., None]).sum(dim=1))
        return out, None, lambda: None


class FlashInfer(AllGather):
    """Its NVLink all-to-all: a fixed number of rows, of which the unused hold anything."""

    def __init__(self, size, no_expert):
        super().__init__(size)
        self._no_expert = no_expert

    def dispatch(self, x, topk_ids, topk_weights, hidden_states_scale, **_):
        assert hidden_states_scale is None
        x, topk_weights, topk_ids = super().dispatch(x, topk_weights, topk_ids, False, None)
        return SimpleNamespace(
            hidden_states=_padded(x, torch.nan),
            hidden_states_scale=None,
            topk_ids=_padded(topk_ids, self._no_expert),
            topk_weights=_padded(topk_weights, torch.nan),
        )

    def get_combine_input_buffer(self, dtype):
        return torch.empty(0, dtype=dtype)

    def combine(self, partial, output):
        self.combine_into_output(partial[:-SPARE_ROWS], output, False)
