"""`push_to_hub`. Only the policy goes up: the rest of a run's folder quotes its rows."""

import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData

from fp8lora.guards.terminal import printable
from fp8lora.training.config import TrainingConfig
from fp8lora.training.run.checkpoints import checkpoint_path, scratch_folder
from fp8lora.training.run.policy import PolicyFiles
from fp8lora.training.world import World

logger = logging.getLogger(__name__)


class Hub:
    """Every rank makes the same calls. The main one uploads, in order and in the background."""

    def __init__(self, args: TrainingConfig, files: PolicyFiles, world: World, kind: str) -> None:
        self._args, self._files, self._world, self._kind = args, files, world, kind
        self._api = HfApi(token=args.hub_token)
        self._repository: str | None = None
        self._upload: Future[Any] | None = None

    def connect(self, folder: Path, token: str | None = None, private: bool | None = None) -> None:
        """Creates the repository, or finds it."""
        if self._world.is_main and not self._repository:
            name = self._args.hub_model_id or folder.resolve().name
            private = self._args.hub_private_repo if private is None else private
            with _explained(f"cannot create {name} on the Hub"):
                url = self._api.create_repo(name, token=token, private=private, exist_ok=True)
            self._repository = url.repo_id

    def after_checkpoint(self, folder: Path, step: int) -> None:
        strategy, checkpoint = self._args.hub_strategy, checkpoint_path(folder, step)
        is_busy = self._world.gather(bool(self._upload and not self._upload.done()))[0]
        skips_none = self._args.hub_always_push or strategy == "all_checkpoints"
        if strategy == "end" or (is_busy and not skips_none):
            return
        name = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(strategy)
        message, folders = f"Training in progress, step {step}", {name: checkpoint} if name else {}
        if upload := self.push(folder, message, checkpoints=folders):
            upload.add_done_callback(_warn_of_failure)

    def push(
        self,
        folder: Path,
        message: str | None,
        *,
        token: str | None = None,
        revision: str | None = None,
        checkpoints: dict[str, Path] | None = None,
        **card: Any,
    ) -> Future[Any] | None:
        """Uploads a copy, made in `folder`, since training goes on and prunes its checkpoints."""
        write = self._files.writer(whole_model=True)
        if not (repository := self._repository):
            return None
        with ExitStack() as stack:
            copy = stack.enter_context(scratch_folder(folder))
            write(copy)
            for name, checkpoint in (checkpoints or {}).items():
                shutil.copytree(checkpoint, copy / name)
            for path in copy.rglob("README.md"):  # The Hub refuses PEFT's for a local base.
                path.unlink()
            (copy / "README.md").write_text(self._card(repository, **card), encoding="utf-8")
            removal = stack.pop_all()

        def upload() -> Any:
            with removal, _explained(f"the upload to {repository} failed"):
                return self._api.upload_folder(
                    repo_id=repository,
                    folder_path=copy,
                    commit_message=message,
                    token=token,
                    revision=revision or self._args.hub_revision,
                )

        self._upload = self._api.run_as_future(upload)
        return self._upload

    def _card(
        self,
        repository: str,
        model_name: str | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
    ) -> str:
        base, is_adapter = self._files.record.model, self._files.is_adapter
        data = ModelCardData(
            base_model=base if base and not os.path.isabs(base) else None,
            library_name="peft" if is_adapter else "transformers",
            datasets=dataset_name,
            tags=["fp8lora", self._kind, *([tags] if isinstance(tags, str) else tags or ())],
        )
        text = f"# {model_name or repository}\n\nTrained with fp8lora's {self._kind.upper()}."
        if is_adapter:
            text += f' Load it with `fp8lora.from_adapter("{repository}")`.'
        return f"---\n{data.to_yaml()}\n---\n\n{text}\n"


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError):
        raise
    except Exception as error:  # A broken connection raises whatever the Hub's HTTP client does.
        raise ConnectionError(f"{problem}: {error}") from error


def _warn_of_failure(upload: Future[Any]) -> None:
    if error := upload.exception():
        logger.warning("A checkpoint did not reach the Hub: %s", printable(error))
