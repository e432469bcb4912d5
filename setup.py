"""Nothing is compiled at install time: `csrc/` travels inside the package and is built on first use."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["structdrop*"]), "structdrop.csrc"],
    package_dir={"structdrop.csrc": "csrc"},
    package_data={"structdrop": ["py.typed"], "structdrop.csrc": ["*", "*/*", "*/*/*"]},
)
