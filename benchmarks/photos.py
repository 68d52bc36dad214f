"""CIFAR-100 as folders of images."""

import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

ROWS_FOR_A_CLASS = {"train": 50, "test": 20}


def write_folders(root: Path) -> None:
    """root/{train,test}/<class>/, from the first rows of each class."""
    archive = Path(os.environ["PYRO_VCL_DATA"], "CIFAR100", "cifar-100-binary.tar.gz")
    with tarfile.open(archive) as files:
        for member in files:
            if (part := Path(member.name).stem) not in ROWS_FOR_A_CLASS:
                continue
            records = np.frombuffer(files.extractfile(member).read(), np.uint8).reshape(-1, 3074)
            for label in range(100):
                (folder := root / part / f"c{label:02}").mkdir(parents=True, exist_ok=True)
                for at, row in enumerate(records[records[:, 1] == label][: ROWS_FOR_A_CLASS[part]]):
                    pixels = row[2:].reshape(3, 32, 32).transpose(1, 2, 0)
                    Image.fromarray(pixels).save(folder / f"{at}.png")
