"""What a `Run` opens on its way to a result."""

from coe_experiments.pipelines.intake.intake import take_in
from coe_experiments.pipelines.resolving import Resolver


def model_of(run):
    return Resolver(run.folder).model()


def taken_in(run, images=None):
    """The model and the data set, with their settings stored as a command stores them."""
    resolver = Resolver(run.folder)
    request = resolver.photos(images)
    intake = take_in(resolver.model(), request)
    run.folder.accept(request, intake)
    return intake
