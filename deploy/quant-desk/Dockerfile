# From the repository's root: docker build -f deploy/quant-desk/Dockerfile -t quant-desk .
FROM python:3.14-slim
WORKDIR /src

# Install only the server's imports. The package's full dependencies include torch and Ray.
COPY requirements/constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt beautifulsoup4 cyclopts fastapi lark orjson psutil pydantic rich sympy uvicorn websockets

COPY pyproject.toml README.md LICENSE ./
COPY envs envs
COPY rollout rollout
COPY rollout_cli rollout_cli
COPY trainer trainer
RUN pip install --no-cache-dir --no-deps .

USER 65532:65532
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# The server exits unless ROLLOUT_TOKEN is set or --no-auth is passed.
ENTRYPOINT ["rollout", "serve-env", "--host", "0.0.0.0"]
