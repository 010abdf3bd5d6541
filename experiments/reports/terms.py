"""Holds the definitions that pages show for technical terms, where those are used."""

TERMS = {
    "atom": "one of up to three words that are given to a patch",
    "channel": "one of the many small detectors inside the model",
    "circuit": "the channels that did most for this one answer",
    "concept": "a word whose score the model's last layer was rewritten to use",
    "control": "the same kind of edit without the thing, to compare with",
    "CPE": "how mixed a channel's meanings are: 0.7 for one kind of patch, and 1 for five or more",
    "held-out": "kept back, so that it can serve as a fair test",
    "logit": "the model's raw score for a class, before it becomes a probability",
    "patch": "the part of a photo that a channel responds to",
    "region": "a part of a class's photos that is peculiar to them, or counts towards the class",
    "probe photos": "the photos that were searched for what each channel responds to",
    "R²": "how well a score tracks its word: 1 is perfectly, and 0 not at all",
    "reliability": "how often a photo with the thing outscores one without: 0.5 is a coin flip",
    "suspect": "something that changes the model's answers, with evidence that it should not",
    "X-Factuality": "the share of a class's leading concepts that a table says are true of it",
    "λ": "how strongly the fit prefers to use few concepts",
}
