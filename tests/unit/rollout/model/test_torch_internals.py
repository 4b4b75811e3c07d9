"""The behaviour of torch's private APIs that `torch_internals.py` relies on."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import linear

from rollout.model.torch_internals import FlashKernel, can_pack_weights, create_packed_linear, has_triton
from rollout.policy.embedded.prepack import prepack_linear_layers

PACKED_DTYPES = list(filter(can_pack_weights, [torch.float32, torch.bfloat16]))


@pytest.mark.parametrize("dtype", PACKED_DTYPES)
@pytest.mark.parametrize("has_bias", [False, True])
@torch.inference_mode()
def test_packed_linear_matches_linear_for_any_row_count(dtype, has_bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(48, 20, bias=has_bias, dtype=dtype)
    packed_linear = create_packed_linear(layer.weight, layer.bias)
    for row_count in (1, 64, 70):
        inputs = torch.randn(1, row_count, 48, dtype=dtype)
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        torch.testing.assert_close(packed_linear(inputs), layer(inputs), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_prepack_linear_layers_uses_new_weights_when_called_again(dtype):
    layer, inputs = torch.nn.Linear(48, 1400, dtype=dtype), torch.ones(3, 48, dtype=dtype)
    prepack_linear_layers(layer)
    assert ("forward" in vars(layer)) == can_pack_weights(dtype)
    layer.weight.fill_(1)
    prepack_linear_layers(layer)
    torch.testing.assert_close(layer(inputs), linear(inputs, layer.weight, layer.bias))


def test_prepack_linear_layers_skips_small_float32_layer():
    prepack_linear_layers(layer := torch.nn.Linear(48, 20))
    assert "forward" not in vars(layer)


def test_has_triton_requires_the_package_and_a_gpu():
    assert has_triton() is (torch.cuda.is_available() and find_spec("triton") is not None)


@pytest.mark.parametrize("window", [None, 4])
def test_flash_kernel_arguments_match_operator_schemas(window):
    query, key = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(10, 6, 32), (14, 2, 32)])
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    kernel = FlashKernel(offsets, offsets, 6, 8, 0.3, window)
    output, logsumexp = kernel.run_forward(query, key, key)
    assert (output.shape, logsumexp.shape) == (query.shape, (6, 10))
    grads = kernel.run_backward(output, query, key, key, output, logsumexp_HQ=logsumexp)
    assert [grad.shape for grad in grads] == [query.shape, key.shape, key.shape]
