import pytest
import torch

from oddfleet.recipes.models.presets import IMAGE_MODELS, LANGUAGE_MODELS


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "layers", "width"),
    [("gpt-mini", 4, 256), ("gpt-small", 12, 768), ("gpt-xl", 24, 2064), ("gpt-1t", 128, 25600)],
)
def test_gpt_has_the_parameters_of_the_formula(name, layers, width):
    vocabulary, length = 50_000, 1024
    with torch.device("meta"):
        model = LANGUAGE_MODELS[name](vocabulary, length)
    assert count(model) == layers * (12 * width**2 + 13 * width) + (2 * vocabulary + length + 2) * width


def test_the_reference_mixture_has_the_parameters_of_the_formula():
    vocabulary, length, width, experts = 30_000, 32, 1024, 6
    with torch.device("meta"):
        model = LANGUAGE_MODELS["moe-large"](vocabulary, length, experts=experts)
    layer = 4 * width**2 + 8 * width + experts * (8 * width**2 + 6 * width)
    assert count(model) == 20 * layer + (2 * vocabulary + length + 2) * width


@pytest.mark.parametrize(("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnets_have_their_published_size_on_imagenet(name, parameters):
    with torch.device("meta"):
        assert count(IMAGE_MODELS[name](3, 224, 1000)) == parameters


@pytest.mark.parametrize("name", ["mlp", "vgg", "resnet20", "vit"])
@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, 5), (3, 75)])
def test_image_models_adapt_to_the_images(name, channels, size):
    model = IMAGE_MODELS[name](channels, size, 7)
    assert model(torch.zeros(2, channels, size, size)).shape == (2, 7)


@pytest.mark.parametrize("name", ["gpt", "lstm", "moe", "mlp", "vgg", "resnet20", "vit"])
def test_a_model_on_the_meta_device_is_filled_module_by_module(name):
    with torch.device("meta"):
        model = LANGUAGE_MODELS[name](11, 8) if name in LANGUAGE_MODELS else IMAGE_MODELS[name](1, 8, 3)
    model.to_empty(device="cpu")
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    for tensor in tensors:
        tensor.fill_(torch.nan)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("name", ["gpt", "lstm", "mlp", "vgg", "resnet20", "vit"])
def test_a_model_takes_a_batch_of_no_rows(name):
    if name in LANGUAGE_MODELS:
        output = LANGUAGE_MODELS[name](11, 8)(torch.zeros(0, 8, dtype=torch.long))
    else:
        output = IMAGE_MODELS[name](1, 8, 11)(torch.zeros(0, 1, 8, 8))
    logits = output[0] if name == "lstm" else output
    assert (logits.shape[0], logits.shape[-1]) == (0, 11)


def test_gpt_does_not_see_ahead():
    model = LANGUAGE_MODELS["gpt"](11, 8).double()
    ids = torch.arange(8)[None]
    torch.testing.assert_close(model(ids)[:, :5], model(ids[:, :5]))


def test_lstm_continues_from_a_state_with_rows_first():
    model = LANGUAGE_MODELS["lstm"](11, 8).double().eval()
    ids = torch.arange(24).view(3, 8) % 11
    _, (hidden, cell) = model(ids[:, :5])
    continued, _ = model(ids[1:, 5:], (hidden[1:], cell[1:]))
    torch.testing.assert_close(continued, model(ids)[0][1:, 5:])
