"""`audio-spectrum` through HTTP, against a plain loop over PyAV and transformers.audio_utils.

Both start from a simulated film with stereo AAC at 48 kHz, and end with stored features. They
alternate, each round on a new file, and the medians are reported.
Usage: python -m benchmarks.audio [SECONDS]
"""

import sys
from itertools import chain

import av
import numpy as np
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from benchmarks.measurement import measure_resources, run_server
from tests.support.sounds import SAMPLE_RATE, write_film

ROUND_COUNT = 3
PERIOD_SECONDS = 20


def write_period(path):
    """Write noise and a frequency sweep, both of varying level, with one frame per second."""
    rng, times = np.random.default_rng(0), np.arange(PERIOD_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    noise = rng.normal(0, 0.05, (2, len(times))) * (1.1 + np.sin(times))
    samples = noise + 0.2 * np.cos(0.7 * times) * np.sin(2 * np.pi * 100 * times**2)
    frames = np.zeros((PERIOD_SECONDS, 32, 32, 3), np.uint8)
    return write_film(path, frames, samples, 1, layout="stereo")


def write_repeated_film(path, period_path, seconds, title):
    """Repeat the packets of `period_path`, each stream without gaps, for `seconds`."""
    with av.open(period_path) as source, av.open(path, "w") as output:
        output.metadata["title"] = title
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        packets = [p for p in source.demux() if p.size and p.pts >= 0]
        repeated_packets = []
        for template, stream in zip(source.streams, streams, strict=True):
            period = [packet for packet in packets if packet.stream is template]
            step = period[0].duration
            for index in range(round(seconds / (step * template.time_base))):
                original = period[index % len(period)]
                packet = av.Packet(bytes(original))
                packet.stream, packet.time_base = stream, template.time_base
                packet.is_keyframe, packet.duration = original.is_keyframe, step
                shift = index // len(period) * len(period) * step
                packet.pts, packet.dts = original.pts + shift, original.dts + shift
                repeated_packets.append(packet)
        output.mux(sorted(repeated_packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def run_plain_loop(path, seconds, output_path):
    resampler = av.AudioResampler("fltp", "stereo", 16_000)
    with av.open(path) as container:
        blocks = [
            resampled.to_ndarray()
            for frame in chain(container.decode(audio=0), [None])
            for resampled in resampler.resample(frame)
        ]
    samples = np.hstack(blocks).mean(0)[: seconds * 16_000]
    samples = np.pad(samples, (120, 120 + seconds * 16_000 - len(samples)))
    window = window_function(400, "hann")
    power = spectrogram(samples, window, 400, 160, power=2, center=False).T
    power *= 2 / (400 * window @ window)
    power[:, [0, -1]] /= 2
    filters = mel_filter_bank(201, 64, 50, 8000, 16_000, mel_scale="slaney").astype(np.float32)
    levels = 10 * np.log10(1 + np.column_stack([power @ filters / 1e-7, power.sum(1) / 1e-6]))
    np.save(output_path, rows := levels.reshape(seconds, 100, -1).mean(1))
    return rows


def main(seconds):
    rounds = []
    with run_server() as (server, client, directory):
        period_path = write_period(directory / "period.mp4")
        client.features(video=period_path, network="audio-spectrum")
        for index in range(ROUND_COUNT):
            path = write_repeated_film(directory / f"{index}.mp4", period_path, seconds, str(index))
            video = client.upload_video(path)
            with measure_resources(server.process.pid) as cinevox:
                result = client.features(video=video, network="audio-spectrum")
            with measure_resources(include_children=False) as peer:
                expected = run_plain_loop(path, seconds, directory / "plain.npy")
            error = np.abs(result.array("spectrum") - expected).max()
            rounds.append((cinevox.seconds, cinevox.peak_gb, peer.seconds, peer.peak_gb, error))
    duration, memory, peer_duration, peer_memory, error = np.median(rounds, axis=0)
    print(
        f"audio-spectrum of {seconds:,} s: {duration:.2f} s and {memory:.1f} GB against "
        f"{peer_duration:.2f} s and {peer_memory:.1f} GB, {peer_duration / duration:.1f}×; "
        f"largest difference {error:.2g} dB"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1200)
