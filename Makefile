PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
MANAGE := $(BIN)/python manage.py
# The tests start a hundred processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test test-slow test-postgres test-isolation databases browser interop simulate soak bench package docs versions lint format migrate

demo: migrate  ## A dozen checkouts at once, on the embedded engine
	@$(MANAGE) demo

serve: migrate  ## The admin, with a worker and sample runs
	@$(MANAGE) serve $(ARGS)

test: $(READY)  ## On SQLite, or on DATABASE_URL
	$(BIN)/pytest -q -n 3 -m "not slow" $(ARGS)

test-slow: $(READY)  ## Real worker processes, and the few other tests that take seconds each
	$(BIN)/pytest -q -n 3 -m slow $(ARGS)

test-postgres: $(READY)  ## On a throwaway PostgreSQL server
	$(BIN)/python -m tests.support.postgres $(BIN)/pytest -q -n 3 $(ARGS)

test-isolation: $(READY)  ## The tests of behaviour, on a PostgreSQL that defaults to REPEATABLE READ
	PGOPTIONS='-c default_transaction_isolation=repeatable\ read' $(BIN)/python -m tests.support.postgres \
		$(BIN)/pytest -q -n 3 tests/behaviour tests/workers/test_limits.py tests/workers/test_atomic_steps.py $(ARGS)

databases: $(READY)  ## MariaDB, and faults and restarts of PostgreSQL
	$(BIN)/pytest -q tests/databases $(ARGS)

browser: $(READY)  ## The admin in headless Chromium
	$(BIN)/pytest -q tests/browser $(ARGS)

interop: $(READY)  ## The official SDKs against the engine; needs Node.js
	$(BIN)/pytest -q tests/interop $(ARGS)

simulate: $(READY)  ## The seeded simulation at length
	$(BIN)/python -m tests.simulation $(ARGS)

soak: $(READY)  ## Real workers under kills, freezes and database restarts
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(READY)  ## Side by side with Celery, Absurd and other peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

package: $(READY)  ## The wheel, installed in a new project as the manual says
	$(BIN)/pytest -q tests/package $(ARGS)

docs: $(READY)  ## The manual as a site with search, in build/site; a broken link fails it
	$(BIN)/mkdocs build

versions:  ## The oldest and the newest Python, Django and libraries
	.ci/versions

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

migrate: $(READY)
	@$(MANAGE) migrate --verbosity 0

$(READY): requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.txt
	@touch $@
