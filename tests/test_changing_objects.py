"""Objects that are not what was listed, and names that mean something else in an address."""

from pathlib import Path

import pytest

from helpers import byte_ids, read_documents, take, write_jsonl
from maxdata import ConfigError, DataError, load_config, make_dataset


@pytest.mark.parametrize("store", ["s3", "gs"], indirect=True)
def test_an_object_that_is_replaced_after_it_was_listed_does_not_reach_the_cache(store):
    url = store.put("a.txt", b"old")
    dataset = make_dataset(load_config("base.yml", f"grain_train_files={url}"), 1)
    store.put("a.txt", b"new")
    with pytest.raises(DataError, match=r"a\.txt was replaced while in use"):
        take(dataset, 1)
    assert not list(Path("maxdata_output").glob("data_cache/blocks/*/*"))


@pytest.mark.parametrize("kind", ["text/html", "text/plain"])
def test_f8_a_maintenance_page_is_not_taken_for_the_file(web, pauses, kind):
    dataset = make_dataset(load_config("base.yml", f"grain_train_files={web.put('a.txt', b'text')}"), 1)
    pages = iter([(200, {"Content-Type": kind}, b"Back in a minute")] * 2)
    web.fault = lambda request: next(pages, None)
    assert take(dataset, 1)[0]["targets"][0, :4].tolist() == list(b"text")
    assert len(pauses) == 2


def test_a_list_on_a_web_server_names_files_there_and_none_here(web):
    names = ["C#.txt", "a%20b.txt", "what?.txt"]
    for name in ["C", "a b.txt", *names]:
        web.put(name, name.encode())
    assert read_documents(web.put("a.list", "\n".join(names).encode())) == byte_ids(names)
    with pytest.raises(DataError, match="line 1 is an absolute path"):
        read_documents(web.put("b.list", bytes(write_jsonl("own.jsonl", ["a"]).resolve())))


def test_two_stars_within_a_name_are_one(s3):
    s3.put("x/a.txt", b"a")
    assert read_documents(f"{s3.url}/x/**.txt") == byte_ids("a")


@pytest.mark.parametrize("text", ['hf_access_token: "hf_SECRET', "a: b\n  hf_access_token: hf_SECRET"])
def test_a_syntax_error_does_not_quote_its_line(text):
    Path("a.yml").write_text(text)
    with pytest.raises(ConfigError, match=r"not valid YAML.*line \d, column") as error:
        load_config("a.yml")
    assert "SECRET" not in str(error.value)


def test_a_secret_key_may_start_like_a_port():
    assert load_config("base.yml", "grain_train_files=s3://KEY:7/SECRET@bucket/a").grain_train_files == "s3://bucket/a"
