"""Captions photos with a small vision-language chat model."""

from PIL import Image

from ..text_models import Pretrained


class CaptionModel(Pretrained):
    """The local captioner, which caches each picture's caption."""

    _classes = "AutoModelForImageTextToText", "AutoProcessor"
    _reducible = True

    def caption(self, picture: Image.Image) -> str:
        return self._cache.memoised(self._write, "captions", self.key)(picture)

    def _write(self, picture: Image.Image) -> str:
        """Asks the model to describe a picture, and returns the first sentence of its reply."""
        model, processor = self._loaded
        request = [
            {"type": "image"},
            {"type": "text", "text": "Describe this photo in one short sentence."},
        ]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": request}], add_generation_prompt=True
        )
        # Tiling a small picture would cost many times as much and show nothing new.
        inputs = processor(
            text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt"
        )
        tokens = model.generate(**inputs.to(model.device), max_new_tokens=48, do_sample=False)
        text = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return text.strip().split(". ")[0].rstrip(".") + "."
