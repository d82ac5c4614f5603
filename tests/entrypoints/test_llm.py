import pytest

from fastdeploy_lite import LLM, GuidedDecodingParams, SamplingParams
from tests.support.models import CLOSE, NEVER_CLOSE, copy_model, edit_json
from tests.support.server import user


@pytest.fixture(scope="module")
def llm(thinking_model):
    return LLM(thinking_model, max_model_len=256)


def test_offline_chat_equals_the_server_s(llm, server, capsys):
    fields = {
        "seed": 3,
        "temperature": 0.8,
        "max_tokens": 40,
        "reasoning_max_tokens": 7,
        "logit_bias": NEVER_CLOSE,
        "stop": "e",
    }
    (result,) = llm.chat(user("Why is the sky blue?"), SamplingParams(**fields))
    online = server.chat(**fields)
    message = online.choices[0].message
    assert (result.outputs.text, result.outputs.reasoning_content) == (
        message.content,
        message.reasoning_content,
    )
    assert (result.usage.reasoning_tokens, result.usage.completion_tokens) == (
        7,
        online.usage.completion_tokens,
    )
    assert "1/1" in capsys.readouterr().err


def test_generate_takes_text_or_ids_one_or_many(llm, capsys):
    params = SamplingParams(temperature=0, max_tokens=3)
    (first,) = llm.generate("1, 2, 3,", params)
    assert first.outputs.text == " 4," and first.outputs.reasoning_content is None
    assert llm.generate(first.prompt_token_ids, params) == [first]
    assert llm.generate(["a, b,", first.prompt_token_ids], params)[1] == first
    assert llm.generate([]) == [] and "2/2" in capsys.readouterr().err


def test_thinking_can_be_turned_off(llm):
    (result,) = llm.chat(
        user("Hi"), SamplingParams(max_tokens=8), chat_template_kwargs={"enable_thinking": False}
    )
    assert result.outputs.reasoning_content is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_min_tokens": 2}, ("WaitWait", "model")),
        ({"reasoning_min_tokens": 2, "reasoning_max_seconds": 600}, ("WaitWait", "model")),
        ({"reasoning_max_seconds": 0, "reasoning_wrap_up": "So."}, ("So.", "deadline")),
    ],
)
def test_thinking_is_controlled_as_it_is_online(llm, fields, expected):
    params = SamplingParams(logit_bias={CLOSE: 100}, response_max_tokens=1, **fields)
    output = llm.chat(user("Hi"), params)[0].outputs
    assert (output.reasoning_content, output.reasoning_end_reason) == expected
    assert output.token_ids[-3] == CLOSE and output.text


def test_mistakes_are_named(llm):
    with pytest.raises(ValueError, match="temprature"):
        SamplingParams(temprature=1)
    with pytest.raises(ValueError, match="maximum context length is 256 tokens"):
        llm.generate(["fine", "word " * 300])
    with pytest.raises(ValueError, match="2 prompts but 1 sampling_params"):
        llm.generate(["a", "b"], [SamplingParams()])
    with pytest.raises(RuntimeError, match="max_len"):
        LLM("anything", max_len=3)


def test_an_interrupted_step_leaves_no_false_prefix(llm, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    prompt, params = list(range(500, 564)), SamplingParams(max_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine._runner, "forward", interrupt)
        llm.generate(prompt, params)
    assert llm.generate(prompt, params)[0].usage.cached_tokens == 0


def test_defaults_and_end_of_text_ids_come_from_the_generation_config(plain_model, tmp_path):
    edit_json(
        copy_model(plain_model, tmp_path) / "generation_config.json",
        temperature=50,
        top_k=1,
        eos_token_id=[28],
    )
    llm = LLM(tmp_path)
    assert llm.generate("1, 2, 3,")[0].outputs.text == " 4"
    assert llm.generate("a", SamplingParams(logit_bias={2: 100}))[0].outputs.token_ids == [2]
    assert llm.generate("1, 2, 3,", SamplingParams(top_k=-1, max_tokens=2, seed=0))[0].outputs.text != " 4"


@pytest.mark.parametrize(
    ("messages", "fields", "says"),
    [
        (user("word " * 300), {}, "maximum context length"),
        ([{"role": "wizard", "content": "Hi"}], {}, "role"),
        (user("Hi"), {"guided_decoding": GuidedDecodingParams(regex="(")}, "regex"),
    ],
)
def test_a_refused_item_of_a_list_is_named(llm, messages, fields, says):
    params = [SamplingParams(max_tokens=1), SamplingParams(max_tokens=1, **fields)]
    with pytest.raises(ValueError, match=f"(?s)^The item at index 1: .*{says}"):
        llm.chat([user("Hi"), messages], params)
