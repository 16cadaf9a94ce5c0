from broken.fault import Fault

SECTION, COMMAND, MODEL, SCHEMA = "config/section.py", "config/command.py", "config/model.py", "config/schema.py"
ANYTHING_IS_A_FLAG = (SECTION, "if kind is Any or _is_a(value, kind):", "if kind in (Any, bool) or _is_a(value, kind):")

FAULTS = [
    Fault(
        "config.routes-agree",
        "a zero is taken for unset",
        *(SECTION, "return section(**values)", "return section(**{k: v for k, v in values.items() if v != 0.0})"),
    ),
    Fault(
        "config.defaults-agree",
        "the YAML has another default",
        *(
            SECTION,
            "    return values\n",
            "    return values | ({'ppo_epochs': 2} if 'ppo_epochs' in values else {})\n",
        ),
    ),
    Fault(
        "config.defaults-accepted",
        "a default is out of its own range",
        *(SCHEMA, "val_max_samples: Limit", "val_max_samples: Count"),
        raises=True,
    ),
    Fault(
        "config.unknown-key",
        "unknown keys are dropped",
        *("config/verl_keys.py", "elif allowed is not None or _has", "elif True or _has"),
    ),
    Fault(
        "config.unknown-name",
        "names are not checked",
        *(SECTION, "elif constraint is not None and value not in constraint:", "elif False:"),
    ),
    Fault(
        "config.names-accepted", "a stale list", SCHEMA, "str, LOSS_AGG_MODES]", "str, LOSS_AGG_MODES[:1]]", raises=True
    ),
    Fault("config.boolean-trust", "text passes for a flag", *ANYTHING_IS_A_FLAG),
    Fault("config.boolean-flag", "text passes for a flag", *ANYTHING_IS_A_FLAG),
    Fault(
        "config.override-config",
        "a nested override is dropped",
        *(MODEL, "            _override(current, value)", "            pass"),
    ),
    Fault(
        "config.hf-config-path",
        "the generation config comes from the weights' folder",
        *(MODEL, "from_pretrained(self.local_hf_config_path)", "from_pretrained(self.local_path)"),
    ),
    Fault(
        "config.external-lib",
        "the library is not imported",
        *(MODEL, "import_external_libs(self.external_lib)", "pass"),
    ),
]
