# Down to WORKDIR this is the output of `langgraph dockerfile FILE`.
FROM langchain/langgraph-api:0.20.8-py3.14

# -- Adding local package . --
ADD . /deps/recall-agent
# -- End of local package . --

# -- Installing all local dependencies --
RUN for dep in /deps/*; do             echo "Installing $dep";             if [ -d "$dep" ]; then                 echo "Installing $dep";                 (cd "$dep" && PYTHONDONTWRITEBYTECODE=1 uv pip install --system --no-cache-dir -c /api/constraints.txt -e .);             fi;         done
# -- End of local dependencies install --
ENV LANGGRAPH_STORE='{"path": "recall_agent.server.store.open_store"}'
ENV LANGGRAPH_AUTH='{"path": "recall_agent.server.auth:auth", "disable_studio_auth": true, "openapi": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}}, "security": [{"token": []}]}}'
ENV LANGGRAPH_HTTP='{"app": "recall_agent.server.app:app", "disable_a2a": true, "disable_mcp": true, "disable_webhooks": true, "cors": {"allow_origins": ["https://smith.langchain.com", "https://eu.smith.langchain.com", "https://apac.smith.langchain.com", "https://aws.smith.langchain.com"], "allow_methods": ["*"], "allow_headers": ["*"], "allow_credentials": true, "expose_headers": ["x-pagination-total", "x-pagination-next", "content-location"]}}'
ENV LANGSERVE_GRAPHS='{"agent": "recall_agent.agent.graph:graph", "consolidate": "recall_agent.server.upkeep:graph"}'

# -- Ensure user deps didn't inadvertently overwrite langgraph-api
RUN mkdir -p /api/langgraph_api /api/langgraph_runtime /api/langgraph_license && touch /api/langgraph_api/__init__.py /api/langgraph_runtime/__init__.py /api/langgraph_license/__init__.py
RUN PYTHONDONTWRITEBYTECODE=1 uv pip install --system --no-cache-dir --no-deps -e /api
# -- End of ensuring user deps didn't inadvertently overwrite langgraph-api --
# -- Removing build deps from the final image ~<:===~~~ --
RUN pip uninstall -y pip setuptools wheel
RUN rm -rf /usr/local/lib/python*/site-packages/pip* /usr/local/lib/python*/site-packages/setuptools* /usr/local/lib/python*/site-packages/wheel* && find /usr/local/bin -name "pip*" -delete || true
RUN rm -rf /usr/lib/python*/site-packages/pip* /usr/lib/python*/site-packages/setuptools* /usr/lib/python*/site-packages/wheel* && find /usr/bin -name "pip*" -delete || true
RUN uv pip uninstall --system pip setuptools wheel && rm /usr/bin/uv /usr/bin/uvx

WORKDIR /deps/recall-agent

# Unless this is set, a LangSmith key makes the server send every conversation there.
ENV LANGSMITH_TRACING=false

# Bake the embedder in, so that a new container downloads nothing.
ARG RECALL_EMBEDDER=Xenova/all-MiniLM-L6-v2
ENV HF_HOME=/opt/models HF_HUB_DISABLE_TELEMETRY=1
RUN python -c "from recall_agent.settings import Settings; \
from recall_agent.storage.embedder import Embedder; Embedder(Settings()).vector_space"
