"""What a part of the soak hands back."""

from dataclasses import dataclass, field


@dataclass
class Report:
    figures: dict = field(default_factory=dict)
    violations: list = field(default_factory=list)

    def require(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def require_clean_log(self, path):
        self.require("Traceback" not in path.read_text(errors="replace"), f"{path} has a traceback")
