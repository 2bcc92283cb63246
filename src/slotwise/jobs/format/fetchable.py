"""What can be told about a resource without asking anyone. Light enough for validation to import."""

import re
from typing import Final, NamedTuple
from urllib.parse import urlsplit

from slotwise.jobs.format.arguments import HuggingFaceResource, OllamaResource, Resource, S3Bucket, S3Resource

_WORD: Final = r"\w[\w.-]*"
_REPOSITORY: Final = re.compile(rf"((datasets|spaces)/)?({_WORD}/)?{_WORD}", re.ASCII)
_MODEL: Final = re.compile(
    rf"(((?P<scheme>https?)://)?(?P<host>{_WORD}(:\d+)?)/(?=.+/))?"
    rf"((?P<namespace>{_WORD})/)?(?P<name>{_WORD})(:(?P<tag>{_WORD}))?",
    re.ASCII,
)
_NAME_BYTES: Final = 255


class ModelName(NamedTuple):
    """`[[SCHEME://]HOST/][NAMESPACE/]NAME[:TAG]`, with Ollama's defaults."""

    name: str
    scheme: str = "https"
    host: str = "registry.ollama.ai"
    namespace: str = "library"
    tag: str = "latest"


def parse_model(model: str) -> ModelName | None:
    match = _MODEL.fullmatch(model)
    return ModelName(**{part: text for part, text in match.groupdict().items() if text}) if match else None


def locations(resource: S3Resource) -> list[S3Bucket]:
    own = [S3Bucket(url=resource.url, files=resource.files)] if resource.url else []
    return [*own, *resource.buckets]


def stays_inside(path: str) -> bool:
    """Whether a file of this name lies within whatever folder it is joined to."""
    return all(
        part not in ("", ".", "..") and "\0" not in part and len(part.encode(errors="replace")) <= _NAME_BYTES
        for part in path.split("/")
    )


def unfetchable(resource: Resource) -> str | None:
    """Why the resource can never be fetched, if that is so."""
    match resource:
        case HuggingFaceResource(repo=repo) if not _REPOSITORY.fullmatch(repo):
            return f'{repo!r} is not the name of a Hugging Face repository, such as "owner/model"'
        case OllamaResource(model=model) if parse_model(model) is None:
            return f'{model!r} is not the name of an Ollama model, such as "llama3.2:1b"'
        case S3Resource():
            return _s3_problem(resource)
    return None


def _s3_problem(resource: S3Resource) -> str | None:
    if not locations(resource):
        return "an S3 resource needs `url` or `buckets`"
    if resource.keys and bool(resource.keys.access_key_id) != bool(resource.keys.secret_access_key):
        return "`IAM` needs both ACCESS_KEY_ID and SECRET_ACCESS_KEY, or neither"
    for location in locations(resource):
        if not _is_s3_url(location.url):
            return "the `url` of an S3 resource is s3://, https:// or http://, a host and a path, and no more"
        if escaping := [name for name in location.files if not stays_inside(name)]:
            return f"{escaping[0]!r} in `files` is not a relative path to a file"
    return None


def _is_s3_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("s3", "https", "http") and not (parts.query or parts.username)
