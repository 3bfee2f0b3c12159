"""States that are computed a layer at a time, as they are asked for, and then let go."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from layerprobe.network.runner import Streamer
from layerprobe.network.text.alignment import Encoding
from layerprobe.probes.design import Features
from layerprobe.progress import Heartbeat, progress
from layerprobe.site import Site
from layerprobe.states.extraction import Plan, ShardJob, shards_in
from layerprobe.states.pooling import pooled_states
from layerprobe.states.sources import SomeSites, StateSource
from layerprobe.states.store import make_room, scratch_entry, write_failure
from layerprobe.states.stored import States


class Stream:
    """Rows of the layer in hand are in scratch files, like the store's, so they take no memory and workers see them.

    Between layers it holds every token's state: in memory, or with `shelves` in files too.
    """

    def __init__(
        self,
        streamer: Streamer,
        encoding: Encoding,
        plan: Plan,
        sites: Sequence[Site],
        *,
        data_name: str,
        store_dtype: str,
        shelves: bool,
    ) -> None:
        model = streamer.model
        self._streamer, self._lease = streamer, scratch_entry(model.name, data_name)
        shards = shards_in(self._lease.folder, plan, model, sites, store_dtype)
        self.states = States(
            self._lease, shards, tuple(sites), plan.rows
        )  # only the layers in hand can be read
        self.reached = 0  # how many blocks the carried states have been through
        self.always: set[int] = set()  # layers that stay in hand once they have been
        self.kept: set[int] = set()  # and those that stay for now
        self._in_hand: set[int] = set()
        self._jobs = [
            ShardJob(shards, shard, (), [encoding.passages[member] for member in members], encoding.rule)
            for shard, members in enumerate(plan.members)
        ]
        self._runners = [streamer.runner(self._lease.folder if shelves else None) for _ in self._jobs]
        self._heartbeat = Heartbeat()

    def bring(self, layer: int) -> None:
        """Have the layer's sites in hand, starting again from the first block if the stream has passed it."""
        if layer in self._in_hand:
            return
        if layer not in self.always:  # which joins the layer in hand
            self._let_go()
        if 0 < layer <= self.reached:
            self._rewind()
        while self.reached < layer - 1:
            self._run(self.reached + 1, ())
        shards = self.states.shards
        sites = tuple(site for site in shards.widths if site.layer == layer)
        size = sum(shards.byte_count(job.shard, site) for job in self._jobs for site in sites)
        make_room(size, is_scratch=True)
        self._run(layer, sites)
        self._in_hand.add(layer)

    def rest(self) -> None:
        self._let_go()
        self._rewind()

    def close(self) -> None:
        self._rewind()
        self._lease.discard()

    def _run(self, layer: int, sites: tuple[Site, ...]) -> None:
        """All the text through one block, or through the embeddings for layer 0."""
        model = self._streamer.model
        place = f"layer {layer} of {model.layout.depth}"
        self._heartbeat.say(f"Streaming {model.name}: {place}.")
        tokens = sum(job.tokens for job in self._jobs)
        read = list(dict.fromkeys([*sites, Site(layer)]))  # so that the block runs to its end
        with self._streamer.holding(layer), progress(f"Extracting {place}", tokens) as advance:
            for job, runner in zip(self._jobs, self._runners, strict=True):
                try:
                    pooled = pooled_states(runner, job.passages, job.rule, read, advance)
                except OSError as error:
                    raise write_failure(error) from error
                if sites:
                    job.write({site: pooled[site] for site in sites}, model)
        self.reached = layer or self.reached
        if layer == model.layout.depth:
            self._rewind()

    def _rewind(self) -> None:
        self.reached = 0
        for runner in self._runners:
            runner.restart()

    def _let_go(self) -> None:
        self._in_hand &= self.always | self.kept
        shards = self.states.shards
        for site in shards.widths:
            if site.layer not in self._in_hand:
                shards.remove(site)


class StreamedSource(StateSource):
    """`rows` says which of the stream's states make each row, as it would of stored ones."""

    is_streamed = True

    def __init__(self, stream: Stream, rows: StateSource) -> None:
        self._stream, self._rows, self.sites = stream, rows, rows.sites

    def features(self, site: Site) -> Features:
        self._stream.bring(site.layer)
        return self._rows.features(site)

    def width(self, site: Site) -> int:
        return self._rows.width(site)

    def stages(self, sites: Sequence[Site] | None = None) -> Iterator[StateSource]:
        """A layer at a time: upward from where the stream is, and then those below."""
        reached = self._stream.reached
        order = sorted(self.sites if sites is None else sites, key=lambda s: (s.layer < reached, s.layer))
        for _, of_one_layer in groupby(order, lambda site: site.layer):
            yield SomeSites(self, list(of_one_layer))

    def keep(self, sites: Iterable[Site]) -> None:
        self._stream.kept = {site.layer for site in sites}

    def rest(self) -> None:
        self._stream.rest()
