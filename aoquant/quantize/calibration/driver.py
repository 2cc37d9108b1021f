"""The block-by-block calibration loop. Each block is replaced atomically, so the model works whenever it stops.

A user's function may fail at any matrix, and cannot be told from an edited one of the same name. So its blocks are
replaced all together once the last is solved, and are never kept in the journal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from aoquant.core.rounding import round_to_nearest
from aoquant.core.scheme import Scheme
from aoquant.core.weight import Weight
from aoquant.models import running
from aoquant.models.state import Method, record_method, record_notes, record_skip
from aoquant.models.structure import Site, sites
from aoquant.nn import layer
from aoquant.nn.tensor import QuantTensor
from aoquant.quantize.calibration import MethodOption, blocks, gradients, journal, method_name
from aoquant.quantize.calibration.data import Samples
from aoquant.quantize.calibration.fitting import BlockCalibrator
from aoquant.quantize.calibration.results import BlockResult, stored_bytes
from aoquant.quantize.calibration.user_method import UserMethod, within
from aoquant.utils.progress import progress
from aoquant.utils.texts import numbered

_PROBE_TOKENS = 16  # on which a block's dataflow is traced
_BATCH_TOKENS = {"cpu": 1024}  # per forward pass
_KEPT_STATES = 2  # hidden states are large, so the journal holds only those after the last blocks


class Calibration:
    """One model's calibration. The constructor checks and captures the inputs; only `run` changes the model."""

    @torch.inference_mode(False)  # autograd cannot use inference tensors
    @torch.no_grad()
    def __init__(self, model: nn.Module, work: Mapping[Site, Scheme], method: MethodOption, samples: Samples) -> None:
        self.model, self.work, self.name, self.samples = model, work, method_name(method), samples
        self.method = method if isinstance(method, str) else UserMethod(method)
        self._all_at_once = isinstance(self.method, UserMethod)
        self._installs: list[Callable[[], None]] = []  # of the blocks that are solved and not yet in the model
        self._shortfall = ""  # for the notes, if "best" could not have the model's gradients
        self.blocks = blocks.find(model, list(work))
        members = list(self.blocks.values())
        self.journal, self.key = None if self._all_at_once else journal.current(), ""
        with running.evaluating(model):
            if self.journal:
                self.journal.require_room(self._disk_bytes(), keys_known=False)
            rows = samples.rows()
            if self.journal:
                self.key = self.journal.key(model, method, {site.name: str(work[site]) for site in work}, *rows)
            size = _BATCH_TOKENS.get(blocks.work_device(members[0]).type, 4096)
            probe = max(rows, key=len)[:_PROBE_TOKENS].unsqueeze(0)
            dense = [scheme for site, scheme in work.items() if site.tensor.ndim == 2]
            traces = method == "best" and any(map(gradients.is_worthwhile, dense))
            traced, others = gradients.split(rows) if traces else ([], rows)
            self._traced_ids = _batches(traced, size)  # of the first batches, whose gradients are taken
            ids = [probe, *self._traced_ids, *_batches(others, size)]
            self.probe, *self.batches = blocks.capture(model, members, ids)
            if self.journal:
                streams = self.probe.by_token().shape[-1] // self.probe.states.shape[-1]
                self.journal.require_room(self._disk_bytes(streams))
        self.tokens = sum(map(len, rows))
        self.float_batches = list(self.batches) if method == "best" else []  # as they are in the float model

    def _disk_bytes(self, streams: int = 1) -> int:
        """The bytes of the journal and the checkpoint together, for so many residual streams."""
        tokens, table = self.samples.count(), running.token_table(self.model)
        assert table is not None
        states = tokens * streams * table.embedding_dim * torch.float32.itemsize * (2 if self.method == "best" else 1)
        chosen = {id(site.tensor) for site in self.work}
        float_bytes = sum(tensor.nbytes for tensor in self.model.parameters() if id(tensor) not in chosen)
        return float_bytes + 2 * sum(stored_bytes(*item) for item in self.work.items()) + _KEPT_STATES * states

    def prepare(self, kernel: str | None) -> None:
        """Do all that must succeed before the model is changed."""
        if self._all_at_once:
            self._solve(kernel)

    def run(self, kernel: str | None) -> None:
        if self._all_at_once:
            self._install()
        else:
            self._solve(kernel)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _solve(self, kernel: str | None) -> None:
        skips = {site.name: site.skip_reason for site in sites(self.model)}
        holders = Counter(id(tensor) for _, tensor in self.model.named_parameters(remove_duplicate=False))
        todo = {site.name: site for site in self.work if holders[id(site.tensor)] == 1}
        traced = self.batches[: len(self._traced_ids)]
        finished = self._resume()
        slopes = self._gradients(traced, finished)
        with progress(f"Calibrating ({self.name})", len(self.blocks), "block") as bar:
            for number, (path, block) in enumerate(self.blocks.items(), 1):
                if not any(name.startswith(f"{other}.") for name in todo for other in self.blocks):
                    break
                own = {name.removeprefix(f"{path}."): todo.pop(name) for name in [*todo] if name.startswith(f"{path}.")}
                if self.journal and number <= finished:
                    result = BlockResult.from_entry(self.journal.read(self.key, f"block{number}"))
                    self._commit(block, own, result, kernel)
                    bar.update()
                    continue
                copy = blocks.working_copy(block, blocks.work_device(block)).eval()
                schemes = {name: self.work[site] for name, site in own.items()}
                dtypes = {name: tensor.dtype for name, tensor in block.named_parameters() if holders[id(tensor)] == 1}
                try:
                    method, given = within(self.method, path), slopes.pop(number - 1, ())
                    fitting = BlockCalibrator(copy, method, schemes, self.probe, self.batches, given)
                    fitting.run({name: skips.get(f"{path}.{name}") for name in dtypes}, dtypes, self.float_batches)
                    result = self._result(block, own, fitting)
                    entry = self.journal and result.to_entry()
                    self._commit(block, own, result, kernel)
                except ValueError as error:
                    left = "The model is unchanged" if self._all_at_once else "It and later blocks are float"
                    raise ValueError(f"{path} cannot be calibrated: {error}. {left}.") from error
                del fitting
                self.probe = self.probe.after(copy)
                for index, batch in enumerate(self.batches):
                    self.batches[index] = batch.after(copy)
                del copy
                if self.journal:
                    self.journal.drop(self.key, f"states{number - _KEPT_STATES}")
                    self.journal.write(self.key, f"block{number}", entry)
                    states = [(batch.states, batch.carried) for batch in self._in_flight()]
                    self.journal.write(self.key, f"states{number}", states)
                bar.update()

    def _gradients(self, batches: list[blocks.Batch], finished: int) -> dict[int, list[Tensor]]:
        """The loss's gradients at the outputs of the blocks that are left, or none if the model has no such thing."""
        if not batches or finished == len(self.blocks):
            return {}
        try:
            with running.evaluating(self.model):
                return gradients.at_blocks(self.model, list(self.blocks.values()), self._traced_ids, batches, finished)
        except (RuntimeError, FloatingPointError) as error:
            cause = str(error).strip().partition("\n")[0]
            self._shortfall = f", against each layer's own output, as the model's backward pass failed ({cause:.200})"
            return {}

    def _in_flight(self) -> list[blocks.Batch]:
        return [self.probe, *self.batches, *self.float_batches]

    def _resume(self) -> int:
        """The number of blocks to take from the journal. The batches move on to the block after those."""
        if self.journal is None:
            return 0
        finished = 0
        while self.journal.read(self.key, f"block{finished + 1}"):
            finished += 1
        while finished and not (states := self.journal.read(self.key, f"states{finished}")):
            finished -= 1
        if not finished:
            if self.journal.has_foreign_entries():
                self.journal.say(f"The work in {self.journal.folder} is another model's or call's, and is not used.")
            return 0
        self.probe, *moved = (
            batch.advanced(finished, *outputs) for batch, outputs in zip(self._in_flight(), states, strict=True)
        )
        self.batches, self.float_batches = moved[: len(self.batches)], moved[len(self.batches) :]
        self.journal.say(f"Resumed after block {finished} of {len(self.blocks)}, from {self.journal.folder}.")
        return finished

    def _result(self, block: nn.Module, own: Mapping[str, Site], fitting: BlockCalibrator) -> BlockResult:
        folded, notes = {}, {}
        for name in fitting.folded - own.keys():
            old = block.get_parameter(name)
            folded[name] = fitting.block.get_parameter(name).to(old, copy=True)
            if not folded[name].isfinite().all():
                raise ValueError(f"scaling takes {name} out of the range of {old.dtype}. Use method='gptq'")
        for name, site in own.items():
            outcome = f"calibrated on {self.tokens:,} tokens{self._shortfall}"
            if unseen := fitting.unseen.get(name):
                outcome += f", but {numbered('expert', unseen)} saw none and got plain rounding"
            if rounded := name not in fitting.weights:
                stack = fitting.block.get_parameter(name).data.reshape(-1, *site.tensor.shape[-2:])
                matrices = stack.mT if site.transposed else stack
                fitting.weights[name] = [round_to_nearest(matrix, self.work[site]) for matrix in matrices]
                cause = "no token reached it" if site.tensor.ndim == 2 else "its routing cannot be followed"
                outcome = f"plain rounding, as {cause}"
            notes[name] = Method(name=self.name, outcome=outcome, fell_back=rounded or bool(unseen or self._shortfall))
        return BlockResult(folded, fitting.weights, notes)

    def _commit(self, block: nn.Module, own: Mapping[str, Site], result: BlockResult, kernel: str | None) -> None:
        """Pack a result for the model's own block, and install it unless all wait for the last."""
        new: dict[str, Tensor] = {}
        for name, values in result.folded.items():
            old = block.get_parameter(name)
            new[name] = nn.Parameter(values.to(old.device), old.requires_grad)
        for name, site in own.items():
            new[name] = _pack(site, result.weights.pop(name), kernel)

        def install() -> None:
            for name, value in new.items():
                path, _, parameter = name.rpartition(".")
                module = block.get_submodule(path)
                if isinstance(value, QuantTensor):
                    layer.install(module, parameter, value)
                    record_skip(module, parameter, None)
                    record_method(module, parameter, result.notes[name])
                else:
                    setattr(module, parameter, value)

        self._installs.append(install)
        if not self._all_at_once:
            self._install()

    def _install(self) -> None:
        try:
            for install in self._installs:
                install()
        except KeyboardInterrupt:
            for install in self._installs:  # half-applied AWQ scales would make the model wrong
                install()
            raise
        self._installs.clear()
        record_notes(self.model, self.samples.take_notes())


def _pack(site: Site, weights: Sequence[Weight], kernel: str | None) -> QuantTensor:
    old = site.tensor
    scheme, dtype_max = weights[0].scheme, torch.finfo(old.dtype).max
    reach = -scheme.element_type.qmin if scheme.symmetric else scheme.element_type.max_code
    if scheme.bits == 4 and not all(reach * weight.full_scales().abs().max().item() <= dtype_max for weight in weights):
        raise ValueError(f"{site.name} is too near the end of the range of {old.dtype}. Load the model in bfloat16")
    moved = (weight.to(old.device) for weight in weights)
    if old.ndim == 2:
        return QuantTensor.from_weight(next(moved), old.dtype, transposed=site.transposed, kernel=kernel)
    return QuantTensor.from_experts(moved, len(weights), old.dtype, transposed=site.transposed, kernel=kernel)


def _batches(rows: Sequence[Tensor], tokens: int) -> list[Tensor]:
    """Batches of about `tokens` tokens, each of sequences of one length, so that there is no padding."""
    by_length: dict[int, list[Tensor]] = {}
    for row in rows:
        by_length.setdefault(len(row), []).append(row)
    return [batch for length, same in by_length.items() for batch in torch.stack(same).split(max(1, tokens // length))]
