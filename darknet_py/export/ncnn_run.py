"""A script: runs the model in a folder on the images there, in float32, and saves each result beside them."""

import importlib
import os
import sys

import numpy as np


def main(folder: str, threads: str, *results: str) -> None:
    ncnn = importlib.import_module("ncnn")  # which has no types
    os.chdir(folder)
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = int(threads), False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    if net.load_param("model.param") or net.load_model("model.bin"):
        sys.exit(1)  # ncnn has said why
    found: dict[str, list[np.ndarray]] = {name: [] for name in results}
    for image in np.load("images.npy"):
        with net.create_extractor() as extractor:
            extractor.input("images", ncnn.Mat(image).clone())
            for name in results:
                failed, result = extractor.extract(name)
                if failed:
                    sys.exit(1)
                found[name].append(np.array(result))
    for name, arrays in found.items():
        np.save(f"{name}.npy", np.stack(arrays))


if __name__ == "__main__":
    main(*sys.argv[1:])
