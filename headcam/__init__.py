"""Shard headcam video, train on it, and mine and label clips, on a laptop or a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0.dev0"

if TYPE_CHECKING:
    from headcam.annotation.export import export_usable as export_usable
    from headcam.annotation.session import pull_labels as pull_labels
    from headcam.annotation.session import push_clips as push_clips
    from headcam.annotation.session import serve_labelling as serve_labelling
    from headcam.annotation.stats import label_stats as label_stats
    from headcam.evaluation.classify import knn as knn
    from headcam.evaluation.classify import probe as probe
    from headcam.evaluation.coco import coco as coco
    from headcam.evaluation.davis import davis as davis
    from headcam.evaluation.export import export_training_split as export_training_split
    from headcam.evaluation.fid import fid as fid
    from headcam.evaluation.pictures import draw_picture as draw_picture
    from headcam.evaluation.suite import run_suite as run_suite
    from headcam.generation.complete import complete as complete
    from headcam.generation.tokenize import tokenize as tokenize
    from headcam.jobs.slurm import Allocation as Allocation
    from headcam.jobs.slurm import submit as submit
    from headcam.mining.mine import estimate_mining as estimate_mining
    from headcam.mining.mine import mine as mine
    from headcam.models.released import load_released as load_released
    from headcam.pipelines.clean import plan_clean as plan_clean
    from headcam.pipelines.make_shards import make_shards as make_shards
    from headcam.pipelines.make_view import pack as pack
    from headcam.pipelines.status import workspace_status as workspace_status
    from headcam.pipelines.verify_shards import verify_shards as verify_shards
    from headcam.purge.plan import plan_purge as plan_purge
    from headcam.reports.orient import orient as orient
    from headcam.reports.report import write_report as write_report
    from headcam.schemas.errors import HeadcamError as HeadcamError
    from headcam.schemas.labels import StudioSettings as StudioSettings
    from headcam.schemas.labels import UsableRule as UsableRule
    from headcam.schemas.mining import LlmSettings as LlmSettings
    from headcam.schemas.mining import MineSettings as MineSettings
    from headcam.schemas.settings import FrameSettings as FrameSettings
    from headcam.schemas.settings import Source as Source
    from headcam.schemas.tasks import TaskSettings as TaskSettings
    from headcam.schemas.views import View as View
    from headcam.shards.shard_set import Sample as Sample
    from headcam.shards.shard_set import ShardSet as ShardSet
    from headcam.shards.stream import Batch as Batch
    from headcam.shards.stream import FrameStream as FrameStream
    from headcam.tasks.build import build_tasks as build_tasks
    from headcam.tasks.run import run_tasks as run_tasks
    from headcam.tasks.score import score_tasks as score_tasks
    from headcam.training.augment import MultiCrop as MultiCrop
    from headcam.training.augment import normalise as normalise
    from headcam.training.data import measure_input as measure_input
    from headcam.training.loop import train as train
    from headcam.training.methods import train_config as train_config
    from headcam.training.paper import paper_runs as paper_runs
    from headcam.training.paper import submit_runs as submit_runs

# Names load on first use, so that reading shards does not import a video decoder.
_HOMES = {
    "Allocation": "jobs.slurm",
    "Batch": "shards.stream",
    "FrameSettings": "schemas.settings",
    "FrameStream": "shards.stream",
    "HeadcamError": "schemas.errors",
    "LlmSettings": "schemas.mining",
    "MineSettings": "schemas.mining",
    "MultiCrop": "training.augment",
    "Sample": "shards.shard_set",
    "ShardSet": "shards.shard_set",
    "Source": "schemas.settings",
    "StudioSettings": "schemas.labels",
    "TaskSettings": "schemas.tasks",
    "UsableRule": "schemas.labels",
    "View": "schemas.views",
    "build_tasks": "tasks.build",
    "coco": "evaluation.coco",
    "complete": "generation.complete",
    "davis": "evaluation.davis",
    "draw_picture": "evaluation.pictures",
    "estimate_mining": "mining.mine",
    "export_training_split": "evaluation.export",
    "export_usable": "annotation.export",
    "fid": "evaluation.fid",
    "knn": "evaluation.classify",
    "label_stats": "annotation.stats",
    "load_released": "models.released",
    "make_shards": "pipelines.make_shards",
    "measure_input": "training.data",
    "mine": "mining.mine",
    "normalise": "training.augment",
    "orient": "reports.orient",
    "pack": "pipelines.make_view",
    "paper_runs": "training.paper",
    "plan_clean": "pipelines.clean",
    "plan_purge": "purge.plan",
    "probe": "evaluation.classify",
    "pull_labels": "annotation.session",
    "push_clips": "annotation.session",
    "run_suite": "evaluation.suite",
    "run_tasks": "tasks.run",
    "score_tasks": "tasks.score",
    "serve_labelling": "annotation.session",
    "submit": "jobs.slurm",
    "submit_runs": "training.paper",
    "tokenize": "generation.tokenize",
    "train": "training.loop",
    "train_config": "training.methods",
    "verify_shards": "pipelines.verify_shards",
    "workspace_status": "pipelines.status",
    "write_report": "reports.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headcam' has no attribute {name!r}")
    return getattr(import_module(f"headcam.{_HOMES[name]}"), name)
