"""The hKR paper's CIFAR-10 and CelebA configurations, on data from TensorFlow Datasets.

    python benchmarks/paper_large.py table5 hkr

They have only been run for a step on mock data. The paper's appendix names neither the attribute of
CelebA that it predicts nor its augmentation: here they are glasses, and mirroring.
"""

import argparse
import math
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

import deel_style_lip as lip

ATTRIBUTE = "Eyeglasses"


def batches(architecture: lip.models.Architecture, split: str, batch_size: int) -> tf.data.Dataset:
    """Images in [0, 1], with their class numbers."""
    faces = architecture.dataset == "celeb_a"

    def prepared(example: dict[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.cast(example["image"], "float32") / 255
        if not faces:
            return image, example["label"]
        image = tf.image.resize_with_crop_or_pad(image, 178, 178)
        image = tf.image.resize(image, architecture.input_shape[:2], antialias=True)
        image = tf.image.random_flip_left_right(image) if split == "train" else image
        return image, tf.cast(example["attributes"][ATTRIBUTE], "int32")

    examples = tfds.load(architecture.dataset, split=split)
    if split == "train":
        examples = examples.shuffle(10 * batch_size).repeat()
    return examples.map(prepared).batch(batch_size).prefetch(2)


def trained(name: str, method: str, batch_size: int | None = None, **fit: Any) -> Any:
    """`fit` holds keywords for Keras's `fit`, in place of the paper's."""
    architecture = lip.models.ARCHITECTURES[name]
    size = batch_size or architecture.batch_size
    model = lip.models.from_paper(name, method, classes=1 if name == "table6" else 10)
    paper = {
        "epochs": architecture.epochs,
        "steps_per_epoch": math.ceil(architecture.samples / size),
    }
    model.fit(batches(architecture, "train", size), shuffle=False, **{**paper, **fit})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architecture", choices=["table5", "table6"])
    parser.add_argument("method", choices=lip.models.METHODS)
    parser.add_argument("--attacked", type=int, default=500, help="the first test images")
    options = parser.parse_args()
    model = trained(options.architecture, options.method)
    test = batches(lip.models.ARCHITECTURES[options.architecture], "test", 1)
    print(lip.certify(model, test))
    found = lip.attacks.attack(model, test.take(options.attacked))
    for radius in (0, 1, 2, 4, 5, 6, 7, 8):
        print(f"accuracy under attack at {radius}: {found.attacked_accuracy(radius):.1%}")


if __name__ == "__main__":
    main()
