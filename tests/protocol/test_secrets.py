import pytest

from airflow_provider_rayxla.protocol.secrets import hide_in_urls


@pytest.mark.parametrize(
    "text",
    [
        "--extra-index-url https://{}@packages.example/simple",
        "--index-url=http://{}@packages.example:8080",
        "lib @ git+https://{}@git.example/lib.git@v1#egg=lib",
        "http://a.example/x,https://{}@b.example/y",
    ],
)
@pytest.mark.parametrize("login", ["me:token", "token", "token:x-oauth-basic", "me@work:it's@x", "${ME}:token"])
def test_a_login_in_a_url_is_hidden_and_the_rest_stays(text, login):
    assert hide_in_urls({"pip": [text.format(login)]}) == {"pip": [text.format("***")]}


@pytest.mark.parametrize(
    "text",
    [
        "https://git.example/a.zip?ref=v2&private_token={0}#sha256=ab",
        "https://s3.example/a.zip?versionId=3&X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "https://blob.example/a.whl?sv=2024&se={0}&sig={0}",
        "https://conda.example/t/{0}/channel",
    ],
)
def test_a_token_elsewhere_in_a_url_is_hidden(text):
    assert hide_in_urls(text.format("ab-0123456789abcdef01234")) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "https://${USER}:${TOKEN}@packages.example/simple",
        "https://__token__:${TOKEN}@packages.example/simple?token=${TOKEN}",
        "git+https://${TOKEN}:x-oauth-basic@git.example/lib@main",
        "git+ssh://git@git.example/lib.git@v1",
        "abfss://container@account.example/a.zip",
        "https://files.example/packages/source/t/tensorflow-text-nightly/a.tar.gz",
        "https://api.example/rows?st=CA&keyword=a&max_tokens=5&mail=a@b",
        "six==1.16; python_version > '3'",
    ],
)
def test_what_is_no_secret_stays(text):
    assert hide_in_urls(text) == text
