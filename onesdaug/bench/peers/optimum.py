"""Optimum's ONNX Runtime pipeline. It pins an older transformers, so it has its own environment.

The weights cross over as a diffusers folder, which `write_models` leaves in the job's scratch.
"""

from __future__ import annotations

from onesdaug.bench.peers.pipeline import OperationCounts, PipelinePeer
from onesdaug.bench.timing import BenchJob
from onesdaug.bundle import Bundle
from onesdaug.errors import BackendError
from onesdaug.files import remove

_MODELS, _EXPORTED, _WORK = "optimum-models", "optimum-onnx", "optimum-work.json"


def write_models(bundle: Bundle, job: BenchJob) -> None:
    """Save the pipeline and its operation counts for Optimum. Runs in onesdaug's environment."""
    from onesdaug.bench.peers.diffusers import count_work, find_generator, load_pipeline

    pipeline = load_pipeline(find_generator(bundle, baseline=job.baseline), adapter=False)
    work = count_work(pipeline, job.side)
    (job.scratch / _WORK).write_text(work.model_dump_json(), "utf-8")
    pipeline.register_modules(feature_extractor=None)
    pipeline.save_pretrained(job.scratch / _MODELS)
    # The older transformers reads a vocabulary only from these two files.
    pipeline.tokenizer.backend_tokenizer.model.save(str(job.scratch / _MODELS / "tokenizer"))


def export_models(bundle: Bundle, job: BenchJob) -> None:
    """Export the saved pipeline to ONNX, then delete it. Runs in Optimum's environment."""
    from optimum.exporters.onnx import main_export

    main_export(
        str(job.scratch / _MODELS),
        job.scratch / _EXPORTED,
        task="image-to-image",
        device="cuda" if job.on_gpu else "cpu",
        dtype="fp16" if job.on_gpu else "fp32",
        do_validation=False,
    )
    remove(job.scratch / _MODELS)


class OptimumPeer(PipelinePeer):
    """Optimum's ONNX Runtime image-to-image pipeline, which has no IP-Adapter."""

    takes_image = False

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        from optimum.onnxruntime import ORTStableDiffusionImg2ImgPipeline

        note = "It does less: it has no IP-Adapter, so no image encoder, and its pictures differ."
        super().__init__(bundle, job, "optimum", note)
        provider = "CUDAExecutionProvider" if job.on_gpu else "CPUExecutionProvider"
        self.work = OperationCounts.model_validate_json((job.scratch / _WORK).read_bytes())
        self.pipeline = ORTStableDiffusionImg2ImgPipeline.from_pretrained(
            job.scratch / _EXPORTED, provider=provider, export=False
        )
        if provider not in self.pipeline.unet.session.get_providers():
            raise BackendError(f"Optimum has no {provider}. Install onnxruntime-gpu beside it.")
        self.pipeline.set_progress_bar_config(disable=True)
