"""examples/variants.py and docs/variants.md."""

import numpy as np
import pytest

import fa_numba
from examples import variants
from tests.cases import D128, Case
from tests.examples import examples

GALLERY = variants.gallery(batch=2, heads=2, n=512)


@pytest.mark.any_backend
@pytest.mark.only_on("cpu", "gpu")
def test_all_together_against_the_reference(target):
    """Each head takes one of the masks, so that one kernel serves them all."""
    gallery = variants.gallery(batch=1, heads=6, n=256)
    masks = [options for options in gallery.values() if "mask_mod" in options]

    def by_head(b, h, p, j, ids, prefix, reach, length, ends):
        given, is_live = {"ids": ids, "prefix": prefix, "reach": reach, "length": length, "ends": ends}, False
        for head, options in enumerate(masks):
            is_live = is_live | (h == head) & options["mask_mod"](b, h, p, j, *map(given.get, options["mod_args"]))
        return is_live

    mod_args = {name: value for options in gallery.values() for name, value in options["mod_args"].items()}
    options = {"score_mod": variants.t5, "mask_mod": by_head, "mod_args": mod_args, "mod_grads": ["table"]}
    target.check(**Case(256, 256, heads=len(masks)).inputs(), **options)


@pytest.mark.wide
@pytest.mark.any_backend
@pytest.mark.parametrize("name", GALLERY)
def test_against_the_reference(target, name):
    wanted = {"mod_grads": ["table"]} if "score_mod" in GALLERY[name] else {}
    target.check(**Case(512, 512, batch=2, **D128).inputs(), **GALLERY[name], **wanted)


@pytest.mark.parametrize("name", GALLERY)
def test_each_variant_gets_exactly_its_tiles(name):
    options, zeros = variants.gallery(batch=1, heads=1, n=2048)[name], np.zeros((2048, 128), np.float16)
    is_live = fa_numba.reference.attention_weights(zeros[:, :1], zeros[:, :1], **options)[0, 0] > 0
    plan = fa_numba.explain(zeros, zeros, zeros, **options, gpu="H100")
    for one in (plan.forward, plan.backward):
        tiles = is_live.reshape(-1, one.query_tile, 2048 // one.key_tile, one.key_tile)
        live, full = tiles.any((1, 3)), tiles.all((1, 3))
        assert one.tiles == ((~live).sum(), full.sum(), (live & ~full).sum())


def seen_by(name, query):
    zeros, options = np.zeros((256, 1)), variants.gallery(batch=1, heads=1, n=256)[name]
    return np.flatnonzero(fa_numba.reference.attention_weights(zeros, zeros, **options)[0, 0, query]).tolist()


def test_the_masks_are_what_they_claim():
    assert seen_by("2-D neighbourhood", 0) == [16 * row + column for row in range(13) for column in range(13)]
    assert seen_by("dilated window", 100) == [*range(68, 133, 4)]
    assert seen_by("block diffusion", 70) == [*range(64, 96), *range(128, 192)]
    assert seen_by("block diffusion", 170) == [*range(128, 192)]
    assert seen_by("draft tree", 226) == [*range(194), 225, 226]  # a child of the root's second child


def test_t5_buckets():
    """The values are those of Transformers' T5."""
    offsets = np.array([-128, -91, -90, -16, -15, -8, -7, 0, 1, 11, 12, 128])
    assert variants.t5_buckets()[offsets + 128].tolist() == [15, 15, 14, 10, 9, 8, 7, 0, 17, 24, 25, 31]


def test_the_picture_is_drawn(tmp_path):
    from matplotlib.image import imread

    variants.draw(tmp_path / "variants.png", n=256, tile=32)
    pixels = np.round(imread(tmp_path / "variants.png")[..., :3] * 255)
    assert (pixels == (0xA9, 0xCB, 0xE8)).all(-1).mean() > 0.02  # the full tiles


def test_the_page_s_examples_hold(pytestconfig):
    exec(examples(pytestconfig, "variants.md"), {})
