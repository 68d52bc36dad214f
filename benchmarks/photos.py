"""CIFAR-100 as folders of images."""

from pathlib import Path

from PIL import Image

from pyro_vcl.experiments.benchmarks.load import data_folder
from pyro_vcl.experiments.benchmarks.readers import cifar100

ROWS_FOR_A_CLASS = {"train": 50, "test": 20}


def write_folders(root: Path) -> None:
    """root/{train,test}/<class>/, from the first rows of each class."""
    dataset = cifar100(data_folder(None), None).as_images()
    for part, count in ROWS_FOR_A_CLASS.items():
        x, y = getattr(dataset, part)
        for label in range(len(dataset.classes)):
            (folder := root / part / f"c{label:02}").mkdir(parents=True, exist_ok=True)
            for at, image in enumerate(x[y == label][:count]):
                Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{at}.png")
