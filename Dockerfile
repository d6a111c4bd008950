# Headrace and nothing else. A job's image starts FROM this one and adds its script.
#   docker build -t headrace .
#   docker build -t headrace:gpu --build-arg EXTRAS='[gpu]' .
FROM python:3.12-slim

ARG EXTRAS=""
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source${EXTRAS}"

# The gpu extra brings the CUDA libraries, and NVIDIA's container runtime adds the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The user that `headrace deploy kubernetes` asks for.
RUN groupadd --gid 10001 headrace && useradd --uid 10001 --gid 10001 --create-home headrace
USER 10001:10001
WORKDIR /app
CMD ["headrace", "--help"]
