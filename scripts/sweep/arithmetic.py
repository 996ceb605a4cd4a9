"""Counts a rank's work at the dispatcher, where no replaced `forward` or fused block can get round it."""

from __future__ import annotations

from torch.utils._python_dispatch import TorchDispatchMode


def _product(result, left, *rest):
    return result.numel() * left.shape[-1]


def _product_added(result, addend, left, *rest):
    return _product(result, left)


def _convolution(result, pixels, weight, bias, stride, padding, dilation, transposed, *rest):
    return (pixels if transposed else result).numel() * weight.shape[1:].numel()


def _attention(result, query, key, value, *rest):
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_with_projections(result, query, key, value, width, *rest):
    return query.numel() * (4 * width + 2 * key.shape[-2])


def _recurrence(result, sequence, input_weight, state_weight, *rest):
    return sequence.shape[:-1].numel() * (input_weight.numel() + state_weight.numel())


MULTIPLICATIONS = {
    **dict.fromkeys(["mm", "bmm", "mv", "matmul", "linear", "_grouped_mm"], _product),
    **dict.fromkeys(["addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv"], _product_added),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"], _attention),
    "_native_multi_head_attention": _attention_with_projections,
    "mkldnn_rnn_layer": _recurrence,
}


class Arithmetic(TorchDispatchMode):
    """`products` is the number of multiplications in matrix products, convolutions and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.products = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here is compiled, and torch's guard against that costs more than a tiny operator."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        multiplications = MULTIPLICATIONS.get(operator.overloadpacket.__name__)
        if multiplications and not args[0].is_meta:
            self.products += multiplications(result, *args)
        return result
