"""The usual input pipeline for DINO: webdataset, PIL and torchvision."""

import random

import webdataset
from PIL import ImageFilter
from torchvision import transforms

from headcam.schemas.images import MEAN, STD

JITTER = {"paper": (0.9, (0.9, 0.9, 0.9, 0.5)), "stock": (0.8, (0.4, 0.4, 0.2, 0.1))}


def _blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class TenCrops:
    def __init__(self, strength, sizes=(224, 96), local_crops=8):
        chance, reach = JITTER[strength]
        bicubic = transforms.InterpolationMode.BICUBIC
        views = [(sizes[0], (0.2, 1), 1.0, 0), (sizes[0], (0.2, 1), 0.1, 0.2)]
        views += [(sizes[1], (0.05, 0.2), 0.5, 0)] * local_crops
        self.views = [
            transforms.Compose(
                [
                    transforms.RandomResizedCrop(size, scale, interpolation=bicubic),
                    transforms.RandomHorizontalFlip(),
                    transforms.RandomApply([transforms.ColorJitter(*reach)], chance),
                    transforms.RandomGrayscale(0.2),
                    transforms.RandomApply([_blur], blur),
                    transforms.RandomSolarize(128, solarise),
                    transforms.ToTensor(),
                    transforms.Normalize(MEAN, STD),
                ]
            )
            for size, scale, blur, solarise in views
        ]

    def __call__(self, sample):
        return [view(sample["jpg"]) for view in self.views]


def pil_dataset(urls, crops):
    dataset = webdataset.WebDataset(urls, resampled=True, shardshuffle=False)
    return dataset.shuffle(200).decode("pil").map(crops)
