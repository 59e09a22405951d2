"""Prune an image classifier with calibration, and see how often it still agrees with the dense one.

    python examples/prune_vision_model.py [microsoft/resnet-50] [--images FOLDER]

It calibrates on random crops of every other image, and tests on crops of the rest. Without
`--images`, it takes the few photographs that come with scikit-image.
"""

import argparse
import itertools
import random
from pathlib import Path

import comparison
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

BATCH = 8
PHOTOGRAPHS = """
    astronaut.png chelsea.png motorcycle_left.png coffee.png ihc.png rocket.jpg
    hubble_deep_field.jpg camera.png grass.png brick.png coins.png clock_motion.png
""".split()


def image_files(folder):
    if folder is None:
        import skimage.data

        return [Path(skimage.data.__file__).with_name(name) for name in PHOTOGRAPHS]
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(files) < 2:
        raise SystemExit(
            f"{folder} has {len(files)} JPEG or PNG files, but two or more are needed."
        )
    return files


def crops(files, count, processor):
    """Batches of `count` squares in all, each at least half as wide as it can be."""
    rng, squares = random.Random(0), []
    for file in itertools.islice(itertools.cycle(rng.sample(files, len(files))), count):
        image = Image.open(file).convert("RGB")
        side = rng.randint((min(image.size) + 1) // 2, min(image.size))
        left, top = (rng.randint(0, size - side) for size in image.size)
        squares.append(image.crop((left, top, left + side, top + side)))
    return processor(squares, return_tensors="pt")["pixel_values"].split(BATCH)


@torch.no_grad()
def classify(model, images):
    return model(images).logits


def main(options):
    processor, files = (
        AutoImageProcessor.from_pretrained(options.model),
        image_files(options.images),
    )
    calibration, test = (
        crops(half, options.crops, processor) for half in (files[::2], files[1::2])
    )
    folders = comparison.save_forms(
        lambda: AutoModelForImageClassification.from_pretrained(options.model, dtype=torch.float32),
        calibration,
        {"torchao": comparison.with_torchao},
        options,
    )

    models, image = {label: comparison.reopen(each) for label, each in folders.items()}, test[0][:1]
    ms = comparison.median_ms(lambda model: comparison.seconds(classify, model, image), models, 9)
    comparison.print_row("", "same class", "in top 5", "file, MB", "memory, MB", "ms per image")
    for label, folder in folders.items():
        logits = torch.cat([classify(models[label], batch) for batch in test])
        if label == "dense":
            expected = logits.argmax(1, keepdim=True)
        places = (logits > logits.gather(1, expected)).sum(1)  # Of the dense model's class.
        comparison.print_row(
            label,
            *(f"{(places < top).float().mean():.0%}" for top in (1, 5)),
            f"{comparison.file_megabytes(folder):.2f}",
            f"{comparison.memory_megabytes(folder, classify, image):.0f}",
            f"{ms[label]:.1f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument(
        "--crops", type=comparison.positive, default=64, help="to calibrate on, and again to test"
    )
    comparison.run(main, parser, "microsoft/resnet-50")
