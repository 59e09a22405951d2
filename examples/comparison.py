"""What the two examples of pretrained models share: making the forms of one, and measuring them."""

import argparse
import importlib.util
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from torch import nn

import sparsemod

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def save_forms(load, calibration, quantizers, options, fine_tune=lambda model: None):
    """Save the model that `load()` gives in each form, and return the folders by their labels."""
    pruned = {"dense": (0, None)}
    pruned |= {f"{100 * each:g}% sparse": (each, calibration) for each in options.sparsities}
    pruned[f"{100 * options.sparsities[0]:g}% by magnitude"] = options.sparsities[0], None
    quantized = {}
    for package, quantize in quantizers.items():
        if importlib.util.find_spec(package):
            quantized[f"int8, {package.removesuffix('.quantization')}"] = quantize
        else:
            print(f"{package} is not installed, so its int8 is left out.")
    folders = {
        label: options.output / re.sub(r"[%, ]+", "-", label) for label in pruned | quantized
    }
    if options.reopen:
        if missing := [str(each) for each in folders.values() if not each.is_dir()]:
            raise SystemExit(f"Run without --reopen first, to make {', '.join(missing)}.")
        return folders

    for label, (sparsity, batches) in pruned.items():
        model = load()
        if sparsity:
            sparsemod.prune_(model, sparsity, calibration=batches)
        fine_tune(model)
        model.save_pretrained(folders[label])
    for label, quantize in quantized.items():
        model = reopen(folders["dense"])
        quantize(model, layers_to_quantize(model))
        model.config.save_pretrained(folders[label])
        torch.save(model, folders[label] / "model.pt")
    return folders


def layers_to_quantize(model):
    """The names of those that `prune_` takes. GPT-2's turn into `nn.Linear`, which others know."""
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, transformers.Conv1D):
            model.set_submodule(name, linear := nn.Linear(*layer.weight.shape))
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    layers = ((name, m) for name, m in model.named_modules() if type(m) in (nn.Linear, nn.Conv2d))
    return {name for name, layer in layers if layer is not model.get_output_embeddings()}


def with_torchao(model, names):
    """The weights alone, so that products stay in float32."""
    from torchao import quantization as ao

    configs = {nn.Linear: ao.Int8WeightOnlyConfig(), nn.Conv2d: ao.IntxWeightOnlyConfig(torch.int8)}
    for layer in map(model.get_submodule, names):
        ao.quantize_(layer, configs[type(layer)], lambda *_: True)
        vars(layer).pop("extra_repr", None)  # torchao's cannot be pickled.


def with_torch_ao(model, names):
    """The weights and the inputs of linear layers, so that products are in int8 too."""
    ao = torch.ao.quantization
    ao.quantize_dynamic(model, dict.fromkeys(names, ao.per_channel_dynamic_qconfig), inplace=True)


def model_class(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def reopen(folder):
    if (folder / "model.pt").exists():
        return torch.load(folder / "model.pt", weights_only=False)
    return model_class(folder).from_pretrained(folder)


def file_megabytes(folder):
    return (
        sum(f.stat().st_size for f in folder.iterdir() if f.suffix in (".safetensors", ".pt")) / 1e6
    )


def memory_megabytes(folder, use, inputs):
    """By how much a new process grows when it opens `folder` and calls ``use(model, inputs)``."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_growth, folder, use, inputs.numpy()).result() / 1e6


def _growth(folder, use, inputs):
    model_class(folder)  # The code that has to be imported is not to count.
    if folder.name.endswith("torchao"):
        importlib.import_module("torchao.quantization")
    before = psutil.Process().memory_info().rss
    model = reopen(folder)
    use(model, torch.from_numpy(inputs))
    return psutil.Process().memory_info().rss - before


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def median_ms(measure, models, laps):
    """Of ``measure(model)`` for each. The models take turns, so that all meet the same noise."""
    times = [[measure(model) for model in models.values()] for _ in range(laps)]
    medians = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
    return dict(zip(models, medians, strict=True))


def print_row(label, *cells):
    print(f"{label:18}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def share(argument):
    if not 0 < float(argument) < 1:
        raise argparse.ArgumentTypeError(f"{argument} is not between 0 and 1; for half, say 0.5")
    return float(argument)


def positive(argument):
    if int(argument) < 1:
        raise argparse.ArgumentTypeError(f"{argument} is not 1 or more")
    return int(argument)


def run(main, parser, default_model):
    """Call `main` with the options of `parser`, and with those that both examples have."""
    parser.add_argument("model", nargs="?", default=default_model, help="a name or a folder")
    parser.add_argument("--sparsities", type=share, nargs="+", default=[0.5, 0.7])
    parser.add_argument("--output", type=Path, help="where to keep the models")
    parser.add_argument("--reopen", action="store_true", help="only measure those in --output")
    options = parser.parse_args()
    if options.reopen and not options.output:
        parser.error("--reopen needs --output")
    with tempfile.TemporaryDirectory() as scratch:
        options.output = options.output or Path(scratch)
        main(options)
