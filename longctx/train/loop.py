"""A training run, from top to bottom. Whatever can be checked is checked before the weights load."""

from longctx.config import Recipe, as_list
from longctx.data.corpus import Corpus
from longctx.data.documents import Encoder
from longctx.data.sources import find_files
from longctx.data.steps import Steps
from longctx.hf.export import export
from longctx.hf.flops import ModelFlops
from longctx.hf.loading import load_config, load_tokenizer, rehearse
from longctx.train.engines import engine_class
from longctx.train.metrics import Meter
from longctx.train.output import RunFolder
from longctx.train.progress import describe_data, progress_display
from longctx.train.settings import resolved
from longctx.train.world import World


def train(recipe: Recipe) -> None:
    recipe = resolved(recipe)
    folder = RunFolder(recipe)
    files = find_files(as_list(recipe.dataset))
    config = load_config(recipe)
    flops = ModelFlops(rehearse(recipe, config))
    tokenizer = load_tokenizer(recipe)
    encoder = Encoder(tokenizer, config.get_text_config().vocab_size, recipe.max_length, recipe.overlong)
    corpus = Corpus(files, encoder)  # the cache's lock lets one process tokenise while the others wait

    world = World(recipe, config)
    with world.failing_together():
        steps = Steps(corpus, recipe, world.parallel.data_rank, world.parallel.data_size)
        world.accelerator.print(describe_data(steps, recipe.max_length))
        if world.size > 1:
            world.accelerator.print(f"engine {recipe.engine}, {world.parallel}")
        engine = engine_class(recipe)(recipe, config, world, len(steps))

        with progress_display(len(steps), world.is_main) as show:
            meter = Meter(flops, world.device, world.size)
            for number, step in enumerate(steps, 1):
                metrics = {"step": number, **engine.take(step), **meter.lap(step)}
                if world.is_main:
                    folder.log(recipe, metrics)
                    show(metrics)

        if recipe.save_final and (model := engine.whole_model()) is not None:
            export(model, tokenizer, engine.dtype, folder.path)
            print(f"The trained model is in {folder.path / 'final'}")
    world.leave()
