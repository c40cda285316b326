"""Checkpoints: the store of named sections, and the state of a run."""

import errno
import hashlib
import math
import pickle
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import MutableSequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from deap import base

from deap_nn.evolution.fingerprint import compute_fingerprint, compute_variable_fingerprints
from deap_nn.evolution.individuals import Genome, Individual, is_individual, replace_contents
from deap_nn.evolution.run import Run
from deap_nn.evolution.serialization import (
    PLAIN_TYPES,
    Decoder,
    Encoder,
    pack_containers,
    unpack_containers,
)
from deap_nn.migrations.checkpoints import adapt_run, migrate_checkpoint
from deap_nn.support.json_envelope import (
    CHECKPOINT_VERSION,
    check_condition,
    read_checksum,
    read_document,
    wrap_parse_errors,
    write_document,
)
from deap_nn.support.parallel import get_global_rng_states, set_global_rng_states
from deap_nn.support.paths import PACKAGE_PREFIXES, FilePath, check_path

# The minimum interval between writes, as a multiple of the duration of the last write.
_WRITE_INTERVAL_RATIO = 20
# A toolbox attribute whose pickle is larger is compared at each write, not in each generation.
_MAX_POLLED_BYTES = 4096
_COUNTERS = ("generation", "evaluations", "improved_at")
_WRITE_LOCK = threading.Lock()


@dataclass(eq=False)
class CheckpointStore:
    """The named sections of one job, such as a search, its pool and their formula.

    Attributes
    ----------
    fingerprint : str
        Of the job's data and parameters.
    path : Path or None
        The file that mirrors `sections`. Without one, they exist only in memory.
    sections : dict
        A `{"fingerprint", "state"}` record for each name. Records are replaced, never mutated.
    final_fingerprint : str or None
        Also accepted by `open`: the job's fingerprint after it has changed a stateful `evaluate`.
    variables : dict or None
        The fingerprint of each variable that `evaluate` reads and that no run has changed.
    """

    fingerprint: str
    path: Path | None = None
    sections: dict[str, Any] = field(default_factory=dict)
    final_fingerprint: str | None = None
    variables: dict[str, str] | None = None
    _file_checksum: str | None = None
    _backup_path: Path | None = None
    _next_write_time: float = -math.inf

    @classmethod
    def open(cls, fingerprint: str, path: FilePath | None, required_section: str = "seed") -> Self:
        """Return the store in the file at `path`, or an empty one if there is no such file.

        Raises
        ------
        ValueError
            If the file belongs to another job: it has another fingerprint, or it has an earlier
            format and lacks `required_section`.
        """
        file = None if path is None else check_path("checkpoint", path)
        store = cls(fingerprint, file)
        if file is None or not file.exists():
            return store
        store._file_checksum = read_checksum(file)
        content = read_document(file, "checkpoint")
        with wrap_parse_errors(file):
            if content.version < CHECKPOINT_VERSION:
                store.sections = migrate_checkpoint(unpack_containers(content))
                store._backup_path = Path(f"{file}.{store._file_checksum!s:.8}.bak")
                is_same_job = required_section in store.sections
            else:
                store.sections = dict(unpack_containers(content["sections"]))
                store.fingerprint = content["fingerprint"]
                variables = content.get("variables")
                store.variables = None if variables is None else dict(variables)
                is_same_job = fingerprint in (store.fingerprint, content["final_fingerprint"])
        if not is_same_job:
            raise ValueError(
                f"The checkpoint {file} belongs to a run with other data, settings or "
                "random_state; only limits such as generations and max_time may change. Pass "
                "another path as checkpoint, or delete this file to restart."
            )
        if store._backup_path:
            _warn(
                f"The checkpoint {file} has format {content.version}, whose data and settings "
                "cannot be verified. Its individuals are evaluated again, and the original file "
                f"is copied to {store._backup_path.name} before it is replaced."
            )
        return store

    @property
    def is_write_due(self) -> bool:
        """Whether `_WRITE_INTERVAL_RATIO` permits another periodic write."""
        return self.path is not None and time.monotonic() >= self._next_write_time

    def write(self, start_time: float | None = None) -> None:
        """Replace the file, if there is one. `start_time` is when encoding the state began."""
        if self.path is None:
            return
        start_time = time.monotonic() if start_time is None else start_time
        content = {
            "fingerprint": self.fingerprint,
            "final_fingerprint": self.final_fingerprint,
            "variables": self.variables,
            "sections": pack_containers(self.sections),
        }
        if self._backup_path and self.path.exists():
            self._backup_path.touch(0o600)
            shutil.copy2(self.path, self._backup_path)
        self._backup_path = None
        shared_path = self.path
        with _WRITE_LOCK:
            try:
                checksum = write_document(self.path, "checkpoint", content, self._check_ownership)
            except FileExistsError:
                self.path = self.path.with_stem(f"{self.path.stem}-{uuid.uuid4().hex[:8]}")
                checksum = write_document(self.path, "checkpoint", content)
        self._file_checksum = checksum
        end_time = time.monotonic()
        self._next_write_time = end_time + _WRITE_INTERVAL_RATIO * (end_time - start_time)
        if self.path != shared_path:
            _warn(f"Another run has written {shared_path}, so this run is saved to {self.path}.")

    def _check_ownership(self, path: Path) -> None:
        if path.exists() and read_checksum(path) != (self._file_checksum or ""):
            raise FileExistsError(errno.EEXIST, "Another run has written the checkpoint")


@dataclass(frozen=True)
class CheckpointSection:
    """One named state in a store. An estimator passes a section as `checkpoint`.

    Attributes
    ----------
    strict : bool
        Whether a changed fingerprint is an error. Otherwise the section is recomputed, as it must
        be after an earlier section has changed its input.
    parameters : str
        A fingerprint that is combined with every one given to `load_state` and `save_state`.
    """

    store: CheckpointStore
    name: str
    strict: bool = False
    parameters: str = ""

    @classmethod
    def open(
        cls, checkpoint: FilePath | CheckpointSection | None, fingerprint: str, name: str
    ) -> CheckpointSection:
        """Return `checkpoint` if it is a section, or else the only section of that file."""
        if isinstance(checkpoint, CheckpointSection):
            return checkpoint
        return cls(CheckpointStore.open(fingerprint, checkpoint, name), name)

    def load_state(self, fingerprint: str | None) -> Any:
        """Return the state that was saved under `fingerprint`, or else None.

        The fingerprint None selects a state that was migrated from an earlier format.
        """
        if (record := self.store.sections.get(self.name)) is None:
            return None
        with wrap_parse_errors(self.store.path):
            stored_fingerprint, state = record["fingerprint"], record["state"]
        if stored_fingerprint == (fingerprint and fingerprint + self.parameters):
            return state
        if self.strict and fingerprint and stored_fingerprint:
            source = f"checkpoint {self.store.path}" if self.store.path else "previous fit"
            raise ValueError(
                f"The {source} belongs to a search with other folds or another fitness. Keep cv "
                "and configure unchanged, and seed a splitter that shuffles; or restart with "
                "warm_start=False and a new checkpoint path."
            )
        return None

    def save_state(self, fingerprint: str, state: Any, write: bool = True) -> None:
        """Replace the state, which must be scalars, lists, tuples, dicts and numeric arrays.

        With `write=False`, it reaches the file with the store's next write.
        """
        record = {"fingerprint": fingerprint + self.parameters, "state": state}
        self.store.sections[self.name] = record
        if write:
            self.store.write()


class RunCheckpoint:
    """Saves and restores one run of `evolve`, with the state of its toolbox.

    The toolbox's state is its `rng`, the attributes that `toolbox.checkpointed` names, and the
    plain attributes and global generators that the run has changed.

    Attributes
    ----------
    is_migrated : bool
        Whether `restore` has loaded an earlier format, whose fitness values are unverified.
    """

    def __init__(
        self,
        checkpoint: FilePath | CheckpointSection,
        toolbox: base.Toolbox,
        run: Run,
        initial_islands: list[list[Individual]],
    ) -> None:
        self.toolbox, self.run, self.initial_islands = toolbox, run, initial_islands
        self.declared_names = getattr(toolbox, "checkpointed", ())
        if isinstance(self.declared_names, str) or set(self.declared_names) - vars(toolbox).keys():
            raise ValueError(
                "toolbox.checkpointed must be a list of the toolbox's attribute names; "
                f"got {self.declared_names!r}."
            )
        self.owns_file = not isinstance(checkpoint, CheckpointSection)
        fingerprint = self._compute_fingerprint()
        self.section = CheckpointSection.open(checkpoint, fingerprint, "run")
        self.store = self.section.store
        self.fingerprint = self.store.fingerprint if self.owns_file else fingerprint
        if self.owns_file:
            self._check_variables()
        self.has_flushed = False
        self.is_migrated = False
        self.encoder = Encoder(toolbox)
        self.plain_encoder = Encoder(toolbox, allow_objects=False)
        self.changed_names: set[str] = set()
        self.initial_digests = {
            name: _compute_digest(value) for name, value in self._get_plain_attributes().items()
        }
        self.initial_rng_states = get_global_rng_states()
        self.snapshot: dict[str, Any] | None = None
        # An unsupported value raises here, before any evaluation.
        self.encoder.encode_individual(initial_islands[0][0])
        self._encode_attributes()

    def _compute_fingerprint(self) -> str:
        return compute_fingerprint(
            self.toolbox.evaluate,
            getattr(self.toolbox, "rng", None),
            list(map(len, self.initial_islands)),
            self.initial_islands[0][0].fitness.weights,
            self.run.rank_by,
        )

    def _check_variables(self) -> None:
        """Raise ValueError if a variable that `evaluate` reads differs from `store.variables`."""
        current = compute_variable_fingerprints(self.toolbox.evaluate)
        if self.store.variables is None:
            self.store.variables = current
        for name, stored in self.store.variables.items():
            if current.get(name, stored) != stored:
                raise ValueError(
                    f"The checkpoint {self.store.path} belongs to a run with other data: the "
                    f"variable {name}, which evaluate reads, has changed. Pass another path as "
                    "checkpoint, or delete this file to restart."
                )

    def _drop_mutated_variables(self) -> bool:
        """Remove the variables that the run has changed from the store; return True if any."""
        if not (self.owns_file and (stored := self.store.variables)):
            return False
        current = compute_variable_fingerprints(self.toolbox.evaluate)
        self.store.variables = {
            name: digest for name, digest in stored.items() if current.get(name) == digest
        }
        return self.store.variables != stored

    def _get_plain_attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.toolbox).items()
            if isinstance(value, PLAIN_TYPES) and name not in self.declared_names
        }

    def _detect_changes(self, max_bytes: float) -> None:
        """Add to `changed_names`, comparing the attributes that initially had up to `max_bytes`."""
        for name, value in self._get_plain_attributes().items():
            size, digest = self.initial_digests.get(name, (0, b""))
            is_polled = name not in self.changed_names and size <= max_bytes
            if is_polled and _compute_digest(value)[1] != digest:
                self.changed_names.add(name)

    def _encode_attributes(self) -> dict[str, Any]:
        attributes = vars(self.toolbox)
        encoded = {
            name: self.encoder.encode(attributes[name], True) for name in self.declared_names
        }
        for name in sorted(self.changed_names & attributes.keys()):
            with suppress(TypeError):  # A container of objects is saved only if it is declared.
                encoded[name] = self.plain_encoder.encode(attributes[name])
        return encoded

    def take_snapshot(self, noise_state: Any, callbacks_pending: bool = False) -> None:
        """Record a finished generation, and write it if a write is due.

        Individuals are not copied, so a snapshot is cheap. It lets `flush` write this generation
        after the next one has raised an exception.
        """
        run, population = self.run, list(self.run.population)
        self._detect_changes(math.inf if run.generation == 1 else _MAX_POLLED_BYTES)
        self.snapshot = {name: getattr(run, name) for name in _COUNTERS} | {
            "callbacks_pending": callbacks_pending,
            "best": run.best,
            # NSGA-II and noise handling change the parents' fitness in the next generation.
            "population": [(member, vars(member.fitness).copy()) for member in population],
            "island_sizes": run.island_sizes,
            "front": run.front,
            "halloffame": list(run.halloffame or []),
            "noise": self.encoder.encode(noise_state),
            "rng": self.toolbox.rng.bit_generator.state if hasattr(self.toolbox, "rng") else None,
            "attributes": self._encode_attributes(),
            "globals": get_global_rng_states(),
        }
        if self.store.is_write_due and not callbacks_pending:
            self.flush(is_final=False)

    def flush(self, is_final: bool = True) -> None:
        """Write the latest snapshot. `is_final` means that this call of `evolve` is ending."""
        start_time, snapshot, store = time.monotonic(), self.snapshot, self.store
        needs_write = snapshot is not None
        if snapshot is not None:
            self.section.save_state(self.fingerprint, self._encode_snapshot(snapshot), write=False)
        if is_final and self.owns_file and self.section.load_state(self.fingerprint):
            final_fingerprint = self._compute_fingerprint()
            needs_write |= final_fingerprint not in (store.fingerprint, store.final_fingerprint)
            store.final_fingerprint = final_fingerprint
        # Hashing large variables is slow, so periodic writes after the first one omit it.
        if (is_final or not self.has_flushed) and self.section.load_state(self.fingerprint):
            needs_write |= self._drop_mutated_variables()
        self.has_flushed = True
        if needs_write:
            store.write(start_time)
        self.snapshot = None

    def _encode_snapshot(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        encode_individual, population = self.encoder.encode_individual, []
        for individual, fitness in snapshot["population"]:
            record = encode_individual(individual)
            # A fitness that was deleted after the snapshot means that the genes have changed.
            if individual.fitness.wvalues:
                record["fitness"] = self.encoder.encode(fitness)
            population.append(record)
        self._detect_changes(math.inf)
        attributes = snapshot["attributes"]
        if self.changed_names - attributes.keys():
            attributes = self._encode_attributes() | attributes
        return snapshot | {
            "best": encode_individual(snapshot["best"]),
            "population": population,
            "front": list(map(encode_individual, snapshot["front"])),
            "halloffame": list(map(encode_individual, snapshot["halloffame"])),
            "logbook": self.encoder.encode_logbook(self.run.logbook, snapshot["generation"] + 1),
            "attributes": attributes,
            "globals": {
                name: state
                for name, state in snapshot["globals"].items()
                if pickle.dumps(state) != pickle.dumps(self.initial_rng_states.get(name))
            },
        }

    def restore(self) -> tuple[Any, bool]:
        """Load any saved state into the run and the toolbox.

        Returns
        -------
        noise_state, callbacks_pending
            The arguments of the saved `take_snapshot` call.
        """
        state = self.section.load_state(self.fingerprint) or self._load_migrated_state()
        if state is None:
            return None, False
        run, decoder = self.run, self._create_decoder()
        with wrap_parse_errors(self.store.path):
            for name in _COUNTERS:
                setattr(run, name, int(state[name]))
            run.best = decoder.decode_individual(state["best"])
            run.population = list(map(decoder.decode_individual, state["population"]))
            run.island_sizes = list(map(int, state["island_sizes"]))
            run.front = list(map(decoder.decode_individual, state["front"]))
            header, run.logbook = run.logbook.header, decoder.decode_logbook(state["logbook"])
            run.logbook.header = header
            check_condition(
                run.population and len(run.logbook) == run.generation + 1, "its run is empty"
            )
            if run.halloffame is not None:
                run.halloffame.clear()
                # Inserting the worst first preserves the order of individuals of equal fitness.
                members = list(map(decoder.decode_individual, state["halloffame"]))
                run.halloffame.update(members[::-1] or [run.best])
            self._restore_toolbox(state, decoder)
            return decoder.decode(state["noise"]), bool(state["callbacks_pending"])

    def _create_decoder(self) -> Decoder:
        # Encoding registers the classes and functions that the saved state may name.
        for island in self.initial_islands:
            for individual in island:
                self.encoder.encode_individual(individual)
        return Decoder(self.encoder, self.initial_islands[0][0], infer_classes=self.is_migrated)

    def _load_migrated_state(self) -> dict[str, Any] | None:
        if (state := self.section.load_state(None)) is None:
            return None
        template, self.is_migrated = self.initial_islands[0][0], True
        try:
            if isinstance(template, Genome):
                tables = getattr(self.toolbox, "probabilities", None)
                state = adapt_run(state, template.genes, tables[0] if tables else None)
            decoder = self._create_decoder()
            for record in (state["best"], *state["population"]):
                decoder.decode_individual(record)
        except (LookupError, TypeError, ValueError) as error:
            message = f"The checkpoint {self.store.path} does not match the toolbox: {error}."
            if self.owns_file:
                raise ValueError(message) from error
            _warn(f"{message} The search {self.section.name!r} restarts.")
            state, self.is_migrated = None, False
        return state

    def _restore_toolbox(self, state: dict[str, Any], decoder: Decoder) -> None:
        attributes = vars(self.toolbox)
        if "rng" in attributes and state["rng"]:
            self.toolbox.rng.bit_generator.state = state["rng"]
        for name, data in state["attributes"].items():
            current = attributes.get(name)
            check_condition(
                not isinstance(current, partial), f"it has a value for the alias {name!r}"
            )
            value = decoder.decode(data, current, in_place=True)
            # `register` may have bound the container itself to an operator.
            if _is_replaceable_in_place(current, value):
                replace_contents(current, value)
            else:
                attributes[name] = value
        self.changed_names |= state["attributes"].keys() - set(self.declared_names)
        set_global_rng_states(state["globals"])
        for name in state["globals"]:
            del self.initial_rng_states[name]


def _compute_digest(value: Any) -> tuple[int, bytes]:
    """Return the size and hash of a pickle of `value`, which is faster than a fingerprint."""
    try:
        data = pickle.dumps(value)
    except pickle.PicklingError, AttributeError, TypeError:  # It contains a local class.
        return 0, compute_fingerprint(value).encode()
    return len(data), hashlib.sha256(data).digest()


def _is_replaceable_in_place(current: Any, value: Any) -> bool:
    if current is value or type(current) is not type(value) or is_individual(current):
        return False
    if isinstance(current, np.ndarray):
        return (current.shape, current.dtype) == (value.shape, value.dtype)
    return isinstance(current, MutableSequence | dict | set)


def _warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)
