// The pictures that wait to go with the next message.

// Every turn sends the whole chat again, and the server takes 16 MiB.
const LARGEST_FILE = 2 ** 20;
const LONGEST_SIDE = 2048;
const SERVER_FORMATS = /^image\/(jpeg|png|webp|gif|bmp)$/;

let picturesRead = Promise.resolve();

const attachedPictures = () => [...byId("attachments").querySelectorAll("img")].map((image) => image.src);

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function shrunk(file) {
  const image = element("img", { src: await dataUrl(file) });
  await image.decode();
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  if (scale === 1 && file.size <= LARGEST_FILE && SERVER_FORMATS.test(file.type)) return image.src;
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const pen = element("canvas", { width, height }).getContext("2d");
  // JPEG would turn what is transparent black.
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  pen.drawImage(image, 0, 0, width, height);
  return pen.canvas.toDataURL("image/jpeg", 0.85);
}

function attach(url) {
  const button = element("button", { type: "button", ariaLabel: "Remove this image" });
  onPress(button, () => button.remove());
  button.append(element("img", { src: url, alt: "" }));
  byId("attachments").append(button);
}

function attachFiles(files) {
  for (const file of files) {
    const refuse = () => showProblem(`${file.name} is not an image that this browser can read.`);
    if (!file.type.startsWith("image/")) refuse();
    else picturesRead = picturesRead.then(() => shrunk(file)).then(attach, refuse);
  }
}

function setUpPictures() {
  onPress(byId("attach"), () => byId("files").click());
  byId("files").onchange = ({ target }) => {
    attachFiles(target.files);
    target.value = "";
  };
  byId("message").onpaste = (event) => attachFiles(event.clipboardData.files);
  // Left to itself, the browser would leave the page to show the file.
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attachFiles(event.dataTransfer.files);
  };
}
