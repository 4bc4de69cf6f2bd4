"""Purge a shard set from its own bytes, since its stored frames may be gone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcam.jobs.runner import Runner
from headcam.pipelines.write_set import write_missing_shards
from headcam.schemas.fingerprint import fingerprint
from headcam.schemas.videos import Probe, Recording, Video
from headcam.shards.index import DESCRIBED, open_index
from headcam.shards.keys import TIME_DIGITS
from headcam.shards.layout import shard_bounds
from headcam.shards.manifest import MANIFEST, read_manifest
from headcam.shards.shard_set import ShardSet
from headcam.shards.staging import Staging, require_replaceable
from headcam.sources.find import dataset_module
from headcam.storage.folders import Folder
from headcam.storage.withdrawals import WHOLE
from headcam.task_sets.withdraw import Barred


def _ids(keys: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(keys, -TIME_DIGITS - 17, -TIME_DIGITS - 1)


def videos_in(folder: Folder, unless_within: set[str]) -> Iterator[Video]:
    manifest, found = read_manifest(folder), set()
    if {each["id"] for each in manifest.recordings} <= unless_within:
        return
    with open_index(folder) as index:
        for batch in index.iter_batches(1 << 18, columns=["key", "video", "subject"]):
            table = pa.table(
                {"id": _ids(batch["key"]), "video": batch["video"], "of": batch["subject"]}
            )
            distinct = table.group_by(table.column_names).aggregate([])
            found |= {(row["id"], row["video"], row["of"]) for row in distinct.to_pylist()}
    dataset = manifest.settings["dataset"]
    for content_id, name, subject in found:
        identity = dataset_module(dataset).identity_of(name) or name
        yield Video(Recording(name, dataset, identity, subject), Probe("", content_id))


@dataclass(frozen=True)
class _Copy:
    frames: ShardSet
    staging: Staging

    def __call__(self, plan: tuple[int, NDArray[np.intp]]) -> None:
        self.staging.write_shard(plan[0], self._samples(plan[1]))

    def _samples(self, rows: NDArray[np.intp]) -> Iterator[tuple[str, bytes, bytes]]:
        shards = self.frames.shard_starts.searchsorted(rows, "right")
        for run in np.split(rows, np.flatnonzero((np.diff(rows) != 1) | np.diff(shards)) + 1):
            keys, jpgs, jsons = self.frames.request(int(run[0]), int(run[-1]) + 1)()
            yield from zip(keys, jpgs, (text.rstrip(b"\0") for text in jsons), strict=True)


def purge_set(folder: Folder, barred: Barred, runner: Runner) -> int:
    """The number of samples that went. A set that has none left goes too."""
    manifest = read_manifest(folder)
    hit = {each["id"]: barred[each["id"]] for each in manifest.recordings if each["id"] in barred}
    if not hit:
        return 0
    kept, videos = _kept_rows(folder, hit)
    if not (gone := manifest.index.frames - len(kept)):
        return 0
    require_replaceable(folder)
    if not len(kept):
        (folder / MANIFEST).remove()
        folder.remove()
        return gone
    staging = Staging(folder.parent, folder.name, fingerprint(manifest.fingerprint, hit))
    shards = [kept[start:stop] for start, stop in shard_bounds(len(kept))]
    work, size = _Copy(ShardSet(str(folder)), staging), manifest.counts["size_bytes"]
    write_missing_shards(staging, len(shards), lambda n: (n, shards[n]), work, 3600, size, runner)
    hours = round(manifest.counts["hours"] * len(kept) / manifest.index.frames, 6)
    staging.publish(
        _columns(folder, shards),
        manifest.settings,
        {"videos": len(videos), "hours": hours},
        manifest.dropped | {"purged": manifest.dropped.get("purged", 0) + gone},
        [each for each in manifest.recordings if WHOLE not in hit.get(each["id"], ())],
    )
    return gone


def _kept_rows(folder: Folder, hit: Barred) -> tuple[NDArray[np.intp], set[str]]:
    masks, videos = [], set()
    with open_index(folder) as index:
        for batch in index.iter_batches(1 << 18, columns=["key", "time_s"]):
            coded, times = pc.dictionary_encode(_ids(batch["key"])), batch["time_s"].to_numpy()
            ids, numbers = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            kept = np.ones(len(times), bool)
            for number, name in enumerate(ids):
                for start_s, end_s in hit.get(name, ()):
                    kept &= (numbers != number) | (times < start_s) | (times > end_s)
            masks.append(kept)
            videos |= {ids[number] for number in np.unique(numbers[kept])}
    return np.flatnonzero(np.concatenate(masks)), videos


def _columns(folder: Folder, shards: list[NDArray[np.intp]]) -> Iterator[dict[str, Any]]:
    with open_index(folder) as index:
        sizes = (index.metadata.row_group(n).num_rows for n in range(index.num_row_groups))
        starts = np.cumsum([0, *sizes])
        for rows in shards:
            first, last = starts.searchsorted(rows[[0, -1]], "right") - 1
            table = index.read_row_groups(range(first, last + 1), DESCRIBED)
            yield table.take(rows - starts[first]).to_pydict()
