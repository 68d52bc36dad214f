import subprocess
import sys

from tables import customers, model_of

SLOW_TO_IMPORT = {
    "joblib",
    "matplotlib",
    "openpyxl",
    "pyro",
    "scipy",
    "sklearn",
    "sympy",
    "torch._dynamo",
    "torchvision",
    "transformers",
}
PREDICT_WITH_EACH = """
import sys
from pyro_vcl_cli.main import main
for model in sys.argv[1:]:
    main(["predict", model, "row.csv"], standalone_mode=False)
print(*sys.modules)
"""


def test_an_exact_head_predicts_without_the_packages_that_are_slow_to_import(few_units):
    model_of(customers(0)).save("classes")
    model_of(customers(0, regression=True)).save("quantity")
    customers(1, rows=1).to_csv("row.csv", index=False)
    command = [sys.executable, "-c", PREDICT_WITH_EACH, "classes", "quantity"]
    *predictions, modules = subprocess.check_output(command, text=True).splitlines()
    assert len(predictions) == 4
    assert SLOW_TO_IMPORT & set(modules.split()) == set()
