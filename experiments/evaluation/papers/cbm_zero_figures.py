"""Holds the numbers that the CBM-zero paper prints, to be shown beside ours."""

# By data set and method: the accuracy, and the mean and the spread of X-Factuality@10.
SCORES: dict[str, dict[str, tuple[float, ...]]] = {
    "cifar10": {
        "Black box": (0.979,),
        "PCBM": (0.937, 0.650, 0.136),
        "LaBo": (0.976, 0.540, 0.080),
        "Label-free CBM": (0.978, 0.670, 0.142),
        "CBM-zero": (0.979, 0.720, 0.125),
    },
    "cifar100": {
        "Black box": (0.873,),
        "PCBM": (0.826, 0.501, 0.173),
        "LaBo": (0.855, 0.422, 0.159),
        "Label-free CBM": (0.848, 0.375, 0.131),
        "CBM-zero": (0.873, 0.456, 0.163),
    },
    "imagenet": {
        "Black box": (0.844,),
        "PCBM": (0.814, 0.307, 0.158),
        "LaBo": (0.830, 0.225, 0.119),
        "Label-free CBM": (0.708, 0.248, 0.126),
        "CBM-zero": (0.844, 0.316, 0.163),
    },
    "cub": {
        "Black box": (0.861,),
        "PCBM": (0.824, 0.119, 0.123),
        "Label-free CBM": (0.831, 0.268, 0.171),
        "CBM-zero": (0.861, 0.598, 0.120),
    },
    "awa2": {
        "Black box": (0.981,),
        "PCBM": (0.632, 0.486, 0.201),
        "LaBo": (0.897, 0.674, 0.161),
        "Label-free CBM": (0.976, 0.673, 0.136),
        "CBM-zero": (0.981, 0.616, 0.146),
    },
    "food101": {
        "PCBM": (0.947, 0.413, 0.185),
        "LaBo": (0.943, 0.335, 0.161),
        "Label-free CBM": (0.944, 0.545, 0.171),
        "CBM-zero": (0.953, 0.556, 0.187),
    },
}
# Tables 3 and A.1: the percent of top concepts that are definitely, probably and perhaps present.
LOCAL = {
    "PCBM": ("5.95 ± 8.39", "2.71 ± 6.01", "0.59 ± 2.92"),
    "Label-free CBM": ("15.7 ± 15.7", "6.99 ± 11.2", "1.30 ± 4.54"),
    "CBM-zero": ("34.3 ± 24.5", "13.3 ± 18.4", "2.40 ± 10.6"),
}
ENCODERS = {
    "open_clip:ViT-L-14:openai": ("10.4 ± 12.3", "5.86 ± 9.72", "1.44 ± 4.60"),
    "open_clip:RN50:openai": ("7.71 ± 11.5", "4.93 ± 9.04", "1.43 ± 4.43"),
    "open_clip:RN101:openai": ("6.69 ± 10.5", "3.73 ± 7.92", "0.97 ± 3.73"),
    "open_clip:ViT-B-16:openai": ("8.97 ± 13.0", "5.04 ± 9.74", "1.17 ± 4.41"),
    "open_clip:ViT-B-32:openai": ("8.45 ± 11.8", "5.43 ± 9.76", "1.54 ± 4.93"),
}
# Figure 4: the pair of classes that is contrasted on each data set.
PAIRS = {
    "food101": ("hamburger", "hot dog"),
    "imagenet": ("orange", "lemon"),
    "awa2": ("zebra", "horse"),
}
