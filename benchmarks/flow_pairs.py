"""Makes optical-flow pairs by warping photos: a moving background, and a patch that moves on its own.

python benchmarks/flow_pairs.py TRAIN_PHOTOS VALID_PHOTOS build/flow
darknet-py train cfg/flownet-small.cfg --data build/flow/flow.data
"""

from pathlib import Path

import click
import cv2
import numpy as np

from darknet_py.formats.flo import write_flo
from darknet_py.formats.images import images_under, read_image

WIDTH, HEIGHT = 128, 96
GRID = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), -1).astype(np.float32)


def moving_layer(photo: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A window of the photo before and after a random turn, zoom and shift, and that motion as a matrix."""
    motion = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), random.uniform(-4, 4), random.uniform(0.95, 1.05))
    motion[:, 2] += random.uniform(-6, 6, 2)
    window = np.eye(3)
    window[:2, 2] = -random.uniform(0, 1, 2) * np.maximum(0, np.subtract(photo.shape[1::-1], (WIDTH, HEIGHT)))
    before, after = (
        cv2.warpAffine(photo, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
        for matrix in (window[:2], motion @ window)
    )
    return before, after, motion


def make_pair(photos: list[Path], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    back, front = (moving_layer(read_image(photos[i]), random) for i in random.integers(len(photos), size=2))
    centre = random.integers(0, (WIDTH, HEIGHT)).tolist()
    axes = random.integers(12, 36, 2).tolist()
    mask = cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), centre, axes, random.uniform(0, 180), 0, 360, 1, -1)
    moved = cv2.warpAffine(mask, front[2], (WIDTH, HEIGHT))
    flows = [cv2.transform(GRID, layer[2]) - GRID for layer in (front, back)]
    first = np.where(mask[..., None], front[0], back[0])
    second = np.where(moved[..., None], front[1], back[1])
    return first, second, np.where(mask[..., None], *flows)


@click.command(help=__doc__)
@click.argument("photo_folders", nargs=2, type=Path)
@click.argument("out", type=Path)
def main(photo_folders: tuple[Path, Path], out: Path) -> None:
    for folder, split, count in zip(photo_folders, ("train", "valid"), (6000, 300), strict=True):
        (out / split).mkdir(parents=True, exist_ok=True)
        photos, random, lines = images_under(folder), np.random.default_rng(count), []
        for index in range(count):
            first, second, flow = make_pair(photos, random)
            names = [f"{split}/{index}{ending}" for ending in ("-a.ppm", "-b.ppm", ".flo")]
            cv2.imwrite(str(out / names[0]), first[..., ::-1])
            cv2.imwrite(str(out / names[1]), second[..., ::-1])
            write_flo(out / names[2], flow)
            lines.append(" ".join(names) + "\n")
        (out / f"{split}.txt").write_text("".join(lines))
    (out / "flow.data").write_text("train = train.txt\nvalid = valid.txt\n")


if __name__ == "__main__":
    main()
