"""The tokenize and detokenize operations, which a model of any kind may serve."""

from infermux.core.dialect import OperationSpec
from infermux.core.operations import DETOKENIZE, TOKENIZE, Detokenize, Tokenize, Tokenized

TOKENIZING = OperationSpec(
    name=TOKENIZE,
    task=Tokenize,
    answer=Tokenized,
    is_sound=lambda task, answer: len(answer.ids) == len(task.texts),
)
DETOKENIZING = OperationSpec(name=DETOKENIZE, task=Detokenize, answer=str)
BY_TASK = {each.task: each for each in (TOKENIZING, DETOKENIZING)}
