"""The 36 task families, one module per domain. A family is a pure solver and a problem generator."""

from envs.quant_desk.families import cybersecurity, finance, industrial, mathematics, media, office, science, software

FAMILIES = tuple(
    family
    for module in (software, industrial, science, office, finance, mathematics, cybersecurity, media)
    for family in module.domain.families
)
