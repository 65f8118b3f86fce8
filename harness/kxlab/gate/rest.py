"""A client for the REST APIs of GitHub and GitLab, which authenticate and paginate alike."""

import itertools
import os
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import urlencode

import msgspec

from kxlab.errors import HostError, InputError

_PAGE_SIZE = 100


class RestApi:
    def __init__(self, name: str, url_template: str, token_variable: str) -> None:
        """The fields of `url_template` are environment variables."""
        self._name = name
        try:
            self._base_url = url_template.format_map(os.environ)
            self._token = os.environ[token_variable]
        except KeyError as error:
            raise InputError(f"{error.args[0]} is not set", f"{name}'s API needs it.") from None

    def send_request(self, method: str, path: str, body: object = None) -> Any:
        request = urllib.request.Request(
            f"{self._base_url}/{path}",
            None if body is None else msgspec.json.encode(body),
            {"Accept": "application/json", "Content-Type": "application/json"},
            method=method,
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return msgspec.json.decode(response.read())
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            raise HostError(
                f"{self._name}'s API failed on {method} {path}: {error}",
                "Check the permissions of the job's token, and run it again.",
            ) from error

    def get_item[T](self, path: str, item_type: type[T]) -> T:
        return msgspec.convert(self.send_request("GET", path), item_type)

    def iterate_items[T](
        self, path: str, item_type: type[T], field: str = "", **query: str
    ) -> Iterator[T]:
        """Yield the items of a paginated list. `field` is its key if the response is an object."""
        for page in itertools.count(1):
            response = self.send_request(
                "GET", f"{path}?{urlencode({**query, 'per_page': _PAGE_SIZE, 'page': page})}"
            )
            page_items = response[field] if field else response
            yield from (msgspec.convert(item, item_type) for item in page_items)
            if len(page_items) < _PAGE_SIZE:
                return
