FROM python:3.14-slim

WORKDIR /src
COPY requirements.lock .
# With PyTorch's index of CPU builds, the image is several gigabytes smaller.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir -c requirements.lock torch torchvision
COPY . .
RUN pip install --no-cache-dir -c requirements.lock . \
    && useradd --uid 1000 --create-home cinevox \
    && install -d -o cinevox /data /weights

USER cinevox
WORKDIR /data
ENV CINEVOX_DATA=/data HF_HOME=/weights
EXPOSE 8000
CMD ["cinevox", "serve", "--host", "0.0.0.0"]
