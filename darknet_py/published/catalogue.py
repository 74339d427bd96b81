"""The models that can be asked for by name, each pinned by the digests of its files."""

from typing import NamedTuple

from darknet_py.support.errors import DarknetError, suggestion

TIMM = "timm/"


class Download(NamedTuple):
    address: str
    digest: str  # after the name of its algorithm


class Published(NamedTuple):
    """A model that `new --like`, the other commands and `Network.load` take by name."""

    name: str
    task: str
    megabytes: int
    licence: str
    about: str
    files: tuple[Download, ...] = ()  # its cfg and its weights. For timm's, a revision and the digest of its arrays


def _darknet(name: str, megabytes: int, about: str, cfg: str, weights: str) -> Published:
    files = (
        Download(f"https://raw.githubusercontent.com/AlexeyAB/darknet/59596d78/cfg/{name}.cfg", f"sha256:{cfg}"),
        Download(f"https://github.com/AlexeyAB/darknet/releases/download/yolov4/{name}.weights", f"sha1:{weights}"),
    )
    return Published(name, "detect", megabytes, "public domain", about, files)


def _fastest(ending: str, megabytes: int, about: str, cfg: str, weights: str) -> Published:
    folder = "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900/ModelZoo/yolo-fastest-1.1_coco"
    digests = {"cfg": cfg, "weights": weights}
    files = tuple(
        Download(f"{folder}/yolo-fastest-1.1{ending}.{kind}", f"sha256:{own}") for kind, own in digests.items()
    )
    return Published(f"yolo-fastest{ending}", "detect", megabytes, "public domain", about, files)


def _timm(name: str, megabytes: int, about: str, revision: str, arrays: str) -> Published:
    return Published(TIMM + name, "classify", megabytes, "Apache-2.0", about, (Download(revision, f"sha256:{arrays}"),))


MODELS = (
    _fastest(
        "",
        1,
        "COCO, by dog-qiuqiu. The quickest to train",
        "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
    ),
    _fastest(
        "-xl",
        4,
        "COCO, by dog-qiuqiu. Twice as wide",
        "c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
        "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
    ),
    _darknet(
        "yolov4-tiny",
        24,
        "COCO, by AlexeyAB",
        "f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e",
        "451caaab22fb9831aa1a5ee9b5ba74a35ffa5dcb",
    ),
    _darknet(
        "yolov4",
        258,
        "COCO, by AlexeyAB. Train it on a GPU",
        "a6d0f8e5c62cc8378384f75a8159b95fa2964d4162e33351b00ac82e0fc46a34",
        "0143deb6c46fcc7f74dd35bf3c14edc3784e99ee",
    ),
    _timm(
        "mobilenetv4_conv_small.e2400_r224_in1k",
        15,
        "ImageNet. The quickest",
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
    _timm(
        "mobilenetv2_100.ra_in1k",
        14,
        "ImageNet",
        "5afa12513b048c79b9147a5d210e9bdc50035481",
        "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
    ),
    _timm(
        "efficientnet_b0.ra_in1k",
        21,
        "ImageNet",
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
    ),
    _timm(
        "resnet18.a1_in1k",
        47,
        "ImageNet",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    _timm(
        "resnet50.a1_in1k",
        102,
        "ImageNet",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
)

# In the order of the detectors' outputs, as COCO spells them.
COCO_CLASSES = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli,
carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote,
keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush"""


def published_as(word: str) -> Published | None:
    """None if it is not a model's name. Of timm's, the tag after the dot may be left out."""
    word = word.replace("\\", "/")
    known = next((model for model in MODELS if word in (model.name, model.name.partition(".")[0])), None)
    if known or not word.startswith(TIMM) or word.endswith((".cfg", ".onnx", ".weights")):
        return known
    if "." not in word or word.count("/") > 1:
        names = [model.name for model in MODELS if model.name.startswith(TIMM)]
        raise DarknetError(f"{word}: give timm's whole name, with the tag after its dot. {suggestion(word, names)}")
    return Published(word, "classify", 0, f"see https://huggingface.co/{word}", "not pinned by a digest")
