"""Check a cache, and collect all its problems."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cachepipe.cache.format import records
from cachepipe.cache.format.records import Commit, Counts, Manifest, Plan, damaged
from cachepipe.cache.images import ImageTally, read_image
from cachepipe.cache.ledger import Ledger, read_record
from cachepipe.cache.locate import ledger_of, locate
from cachepipe.cache.mirror import check_size, checked_path
from cachepipe.cache.sharing import local_teacher
from cachepipe.cache.store import open_store
from cachepipe.cache.store.base import Listed, Store
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import DamagedCacheError
from cachepipe.results.caching import Alignment
from cachepipe.results.inspection import InspectResult, TargetsSummary
from cachepipe.runtime.background import map_ahead
from cachepipe.runtime.logs import progress

if TYPE_CHECKING:
    from cachepipe.cache.audit import AlignmentAudit
    from cachepipe.cache.shard import Shard

_TOKENS_AT_ONCE = 4096


@dataclass
class Findings:
    """What `verify` learned about a cache: its counts, its problems and its alignment."""

    location: str
    quick: bool = False
    ledger: Ledger | None = None  # None if not even the plan can be read
    counts: Counts = field(default_factory=Counts)
    units: int | None = None
    committed_units: int = 0
    damage: dict[str, str] = field(default_factory=dict)  # problem -> advice
    bad_records: list[str] = field(default_factory=list)  # the names of the records that the problems belong to
    alignment: Alignment | None = None

    @property
    def problems(self) -> list[str]:
        """Each problem, followed by its advice."""
        return [str(DamagedCacheError(problem, advice)) for problem, advice in self.damage.items()]

    @contextmanager
    def collect_errors(self, record: str) -> Iterator[None]:
        """Catch damage in the block and record it as a problem of the named record, so that checking continues."""
        try:
            yield
        except DamagedCacheError as error:
            self.damage[error.problem] = error.advice
            self.bad_records.append(record)

    def summary(self) -> InspectResult:
        """Return the findings as the result of `inspect`."""
        plan = self.ledger.plan if self.ledger else None
        identity = plan.identity if plan else None
        teacher = local_teacher(plan) if plan else None
        return InspectResult(
            ok=not self.damage,
            problems=self.problems,
            quick=self.quick,
            complete=bool(self.ledger and self.ledger.manifest),
            location=self.location,
            id=plan.id if plan else None,
            created=plan.provenance.get("created") if plan else None,
            sources=[source.name for source in identity.sources] if identity else [],
            teacher=teacher.name if teacher else None,
            teacher_revision=teacher.revision if teacher else None,
            teacher_dtype=teacher.dtype if teacher else None,
            engine=teacher.engine if teacher else None,
            engine_version=teacher.engine_version if teacher else None,
            teacher_context=bool(identity and identity.has_context),
            teacher_context_dropped=bool(identity and identity.context_dropped),
            retokenized=bool(identity and identity.is_projected),
            tokenizer=identity.tokenizer.name if identity else None,
            targets=TargetsSummary(**identity.targets.model_dump(exclude_none=True)) if identity else None,
            hidden=list(identity.hidden) if identity else [],
            units=self.units,
            committed_units=self.committed_units,
            alignment=self.alignment,
            **self.counts.summary(),
        )


def verify_named(name: str, settings: StorageSettings, *, quick: bool) -> Findings:
    """Verify the cache that a manifest file, folder or URL names."""
    findings = Findings(open_store(name, settings).location)
    with findings.collect_errors(records.MANIFEST):
        return verify(*locate(name, settings), quick=quick)
    return findings


def verify(store: Store, manifest: Manifest | None = None, *, quick: bool, latest: int | None = None) -> Findings:
    """Check a cache, and collect all its problems instead of stopping at the first.

    With `quick`, check the records and the files' presence and sizes. Otherwise also check every checksum, decode every
    document, and audit the alignment. With `latest`, check only that many of the newest units.
    """
    findings = Findings(store.location, quick)
    findings.ledger = ledger = _open(store, manifest, findings)
    if ledger is None:
        return findings
    with findings.collect_errors(records.END):
        findings.units = ledger.units()
        if ledger.plan.units is None and Ledger(store, ledger.plan).units() != findings.units:
            raise damaged(store.url(records.END), "is missing, or differs from the manifest")
    units: list[int] = []
    with findings.collect_errors(records.END):
        units = ledger.committed_units()
    findings.committed_units = len(units)
    if latest and len(units) > latest:
        listed = store.listing("commits")
        units = sorted(units, key=lambda unit: listed.get(records.commit_name(unit), Listed(0, 0)).written)[-latest:]
    if units or store.size(records.ASSETS) is not None:
        _check_assets(ledger, findings, quick=quick)

    def check_sizes(unit: int) -> Commit | None:
        """Read a unit's commit, and check the sizes of its files. Returns None if the commit is damaged."""
        with findings.collect_errors(records.commit_name(unit)):
            commit = ledger.find_commit(unit)
            for file in (*commit.files(), *commit.images) if commit else []:
                with findings.collect_errors(records.commit_name(unit)):
                    check_size(store.size(file.name), file, store)
            return commit
        return None

    commits: Iterator[Commit] = filter(None, map_ahead(check_sizes, units, store.threads))
    if not quick:
        commits = _check_contents(ledger, commits, findings)
    images = ImageTally()
    findings.counts = images.correct(Counts.total(map(images.add, commits)))
    if ledger.manifest:
        # Sizes and top mass may change a little when a unit is rebuilt, and copies of the manifest must stay valid.
        stable = {"rows", "documents", "tokens", "loss_tokens", "eval_documents", "dropped"}
        with findings.collect_errors(records.MANIFEST):
            stated, found = (counts.model_dump(include=stable) for counts in (ledger.manifest.counts, findings.counts))
            if stated != found and not findings.damage:
                raise damaged(store.url(records.MANIFEST), "has counts that differ from those of the commits")
    return findings


def _open(store: Store, manifest: Manifest | None, findings: Findings) -> Ledger | None:
    """Open the cache, without its manifest if that is damaged. Returns None if the plan cannot be read either."""
    with findings.collect_errors(records.MANIFEST):
        return ledger_of(store, manifest)
    with findings.collect_errors(records.PLAN):
        if plan := read_record(store, Plan, records.PLAN):
            return Ledger(store, plan)
    return None


def _check_assets(ledger: Ledger, findings: Findings, *, quick: bool) -> None:
    """Check the size of each asset and, unless `quick`, its checksum."""
    with findings.collect_errors(records.ASSETS):
        for file in ledger.assets().files():
            with findings.collect_errors(records.ASSETS):
                check_size(ledger.store.size(file.name), file, ledger.store)
                if not quick:
                    with checked_path(ledger.store, file, fresh=True):
                        pass


def _check_contents(ledger: Ledger, commits: Iterator[Commit], findings: Findings) -> Iterator[Commit]:
    """Check and decode each commit's shards, and yield the commit. Sets `findings.alignment` at the end."""
    from cachepipe.cache.audit import AlignmentAudit  # these load torch, which --quick does without
    from cachepipe.cache.reader import UnitReader, index_matches

    reader, audit = UnitReader(ledger), AlignmentAudit()
    # Exact targets cannot be decoded without the lm_head. If that is damaged, the units must not count as damaged too.
    decodable = records.ASSETS not in findings.bad_records or ledger.plan.identity.targets.kind != "exact"
    with progress("inspect", total=ledger.manifest.counts.shard_bytes if ledger.manifest else None, unit="B") as bar:
        for commit in commits:
            with findings.collect_errors(records.commit_name(commit.unit)):
                shards = reader.shards(commit, "fresh")
                if not index_matches(shards, commit.counts):
                    raise damaged(ledger.store.url(records.commit_name(commit.unit)), "miscounts its shards' tokens")
                for shard in shards:
                    if shard.record.states:
                        shard.open_states()
                    if decodable:
                        _decode(shard, audit)
                _check_images(ledger, commit, shards)
            bar.update(commit.counts.shard_bytes)
            yield commit
    findings.alignment = audit.result()


def _check_images(ledger: Ledger, commit: Commit, shards: "list[Shard]") -> None:
    """Check that a commit lists the images of its documents, and check the bytes of each."""
    from cachepipe.cache.reader import entries_of

    store = ledger.store
    used = {span.image.key for entry in entries_of(shards) for span in entry.images()}
    if used != {file.checksum for file in commit.images}:
        raise damaged(store.url(records.commit_name(commit.unit)), "does not list the images of its documents")
    for _ in map_ahead(lambda file: read_image(store, file.checksum, file.size), commit.images, store.threads):
        pass


def _decode(shard: "Shard", audit: "AlignmentAudit") -> None:
    """Decode every document of a shard, which raises if one is damaged.

    Documents are decoded one at a time until the alignment audit has enough. The rest are decoded in batches, which
    is several times faster.
    """
    from cachepipe.cache.reader import entries_of, load_packed

    pending, tokens = [], 0
    for entry in entries_of([shard]):
        if audit.wants_more:
            audit.add(entry.load())
            continue
        entry.teacher_view()
        pending.append(entry)
        tokens += entry.tokens
        if tokens >= _TOKENS_AT_ONCE or entry.number == len(shard) - 1:
            load_packed(pending, shard.identity.hidden)
            pending, tokens = [], 0
