"""Unpacks Debian's dataset-fashion-mnist into class folders, or rebuilds the embedded sample from it.

python benchmarks/fashion_mnist.py build/fashion
python benchmarks/fashion_mnist.py --sample data
"""

import gzip
from pathlib import Path

import click
import cv2
import numpy as np

SOURCE = Path("/usr/share/datasets/fashion-mnist")
NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
SPLITS = {"train": ("train", 400), "valid": ("t10k", 50)}  # with the sample's images of each class


def read_split(prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((SOURCE / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--sample", is_flag=True)
def main(folder: Path, sample: bool) -> None:
    for split, (prefix, count) in SPLITS.items():
        images, labels = read_split(prefix)
        if sample:
            sheet = np.hstack([images[labels == k][:count].reshape(-1, 28) for k in range(len(NAMES))])
            cv2.imwrite(str(folder / f"fashion-{split}.png"), sheet, [cv2.IMWRITE_PNG_COMPRESSION, 9])
            (folder / "fashion.names").write_text("\n".join(NAMES) + "\n")
            continue
        for name in NAMES:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            cv2.imwrite(str(folder / split / NAMES[label] / f"{index:05d}.png"), image)


if __name__ == "__main__":
    main()
