from fastdeploy_lite.worker import host


def test_a_container_s_limits_bound_the_cores_and_the_memory(tmp_path, monkeypatch):
    files = {
        "membership": "0::/pod/app\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/app/cpu.max": "max 100000\n",
        "pod/app/memory.max": "1000\n",
        "pod/app/memory.stat": "anon 300\nfile 600\nshmem 50\n",
    }
    (tmp_path / "pod/app").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.free_memory()) == (1, 650)
