"""A model and its photos, as the pipelines get them from a `Run`."""

from coe_experiments.pipelines.intake.intake import take_in
from coe_experiments.pipelines.requests import Memory, PhotosRequest
from coe_experiments.pipelines.resolving import Resolver


def opened(run, images, splits=None):
    """Returns the open model, and the training photos. Nothing is remembered."""
    resolver = Resolver(run.folder)
    model, memory = resolver.model(), Memory(resolver.settings)
    request = PhotosRequest(model=model.settings, images=resolver.located(images), memory=memory)
    intake = take_in(model, request, splits)
    return intake.model, intake.dataset.train
